"""A small terminal chat with a running server."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamasup.cli.remote import DEFAULT_URL, ApiKey, ModelName, Url, connected
from llamasup.errors import ContextExceededError, LlamasupError
from llamasup.safe_text import printable

if TYPE_CHECKING:
    from llamasup.client.client import Client
    from llamasup.client.replies import ChatReply

_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D ends."


def chat(
    model: ModelName = None,
    prompt: Annotated[
        str | None, typer.Argument(help="Answer only this, followed by any piped input.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For each answer.")] = 4096,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Chat with a running server. Each line of input is one message."""
    start = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with connected(url, api_key, when_stopped=0) as session:
        model = model or session.ask(_only_chat_model)
        if prompt is not None:
            text = prompt if interactive else f"{prompt}\n\n{sys.stdin.read()}".strip()
            only = [*start, {"role": "user", "content": text}]
            session.ask(functools.partial(_answer, only, model, max_tokens))
            return
        if interactive:
            import readline  # noqa: F401  (importing it gives `input` its line editing)

            typer.echo(_HELP, err=True)
        messages: list[Any] = start
        while (line := _read("> " if interactive else "")) not in (None, "/exit"):
            if line == "/clear":
                messages = start
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = session.ask(functools.partial(_answer, asked, model, max_tokens))
                    messages = [*asked, reply.message]
                except (LlamasupError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    typer.echo(_explain(error), err=True)


def _read(prompt: str) -> str | None:
    with contextlib.suppress(EOFError):
        return input(prompt).strip()
    return None


async def _only_chat_model(client: "Client") -> str | None:
    """With several, the server's answer to the first message lists them."""
    names = [model.id for model in await client.models() if model.kind in (None, "chat")]
    return names[0] if len(names) == 1 else None


async def _answer(
    messages: list[Any], model: str | None, max_tokens: int, client: "Client"
) -> "ChatReply":
    async with client.stream_chat(messages, model=model, max_tokens=max_tokens) as chunks:
        try:
            async for chunk in chunks:
                if chunk.reasoning:
                    typer.secho(printable(chunk.reasoning), nl=False, dim=True, err=True)
                typer.echo(printable(chunk.text), nl=False)
        finally:
            typer.echo()
        reply = await chunks.reply()
    if timings := reply.timings:
        speed = f"{timings.predicted_n} tokens, {timings.predicted_per_second or 0:.1f} tokens/s"
        cut = "; cut at its limit" if reply.finish_reason == "length" else ""
        typer.secho(f"[{speed}{cut}]", dim=True, err=True)
    return reply


def _explain(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "[stopped, and left out of the conversation]"
    advice = " /clear starts anew." if isinstance(error.__cause__, ContextExceededError) else ""
    return f"error: {printable(str(error))}{advice}"
