"""The commands for a machine that several people use."""

import functools
import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.common import AsJson, reporting, table
from llamasup.cli.remote import DEFAULT_URL, FOLLOW_SECONDS, ApiKey, Url, connected, shown_time
from llamasup.errors import InputError
from llamasup.request_record import KeyUsage, RequestRecord
from llamasup.safe_text import printable

if TYPE_CHECKING:
    from llamasup.client.client import Client
    from llamasup.client.replies import Requests

KEY_BYTES = 32
_SPENT = ("QUEUED", "LOADING", "PROMPT", "GENERATING", "IN", "CACHED", "OUT")
_HEADS = ("TIME", "KEY", "CLIENT", "MODEL", "ROUTE", "STATUS", *_SPENT)


def requests(
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on as requests end.")] = False,
    lines: Annotated[int, typer.Option("-n", "--lines", min=1, help="How many to show.")] = 20,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show a running server's latest requests, and where their time went."""
    with connected(url, api_key, when_stopped=0) as session:
        found = session.ask(lambda client: client.requests(limit=lines))
        records, last = found.requests + ([] if follow else found.open), 0
        widths: list[int] = []
        while True:
            for line in map(json.dumps, map(vars, records)) if as_json else _lines(records, widths):
                typer.echo(printable(line, keep=""))
            if not follow:
                return
            last = max([last, *(one.number or 0 for one in records)])
            time.sleep(FOLLOW_SECONDS)
            records = session.ask(functools.partial(_newer, last)).requests


def usage(url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show each key's totals since the server's start."""
    with connected(url, api_key) as session:
        found = session.ask(lambda client: client.usage())
    rows = [
        (one.key or "-", str(one.requests), str(one.errors), *_spent(one)) for one in found.keys
    ]
    lines = [
        f"Since {shown_time(found.since)}:",
        *table([("KEY", "REQUESTS", "ERRORS", *_SPENT), *rows]),
    ]
    typer.echo(found.model_dump_json() if as_json else printable("\n".join(lines)))


def key(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")],
    admin: Annotated[bool, typer.Option("--admin", help="Let it reload, and see all.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make an API key, and print its table for llamasup.toml."""
    with reporting():
        import secrets

        import tomlkit

        from llamasup.plan.config.policy import model_name
        from llamasup.plan.keys import digest_of

        try:
            model_name(name)
        except ValueError:
            text = f"{name!r} cannot be a key's name. Use letters, digits, - and _."
            raise InputError(text) from None
    secret = f"sk-{secrets.token_urlsafe(KEY_BYTES)}"
    own = {"key-sha256": digest_of(secret.encode()).hex(), **({"admin": True} if admin else {})}
    if as_json:
        typer.echo(json.dumps({"name": name, "key": secret, **own}))
        return
    # Only the table goes to stdout, so that `>> llamasup.toml` never stores the key itself.
    typer.echo(f"The key for {name}, which is shown only now: {secret}", err=True)
    typer.echo("It works once its table is in llamasup.toml, after `llamasup reload`.", err=True)
    typer.echo(f"\n{tomlkit.dumps({'keys': {name: own}})}", nl=False)


async def _newer(last: int, client: "Client") -> "Requests":
    return await client.requests(after=last)


def _lines(records: list[RequestRecord], widths: list[int]) -> list[str]:
    """`widths` holds those of the columns so far. The heads come again when one has to grow."""
    rows = list(map(_row, records))
    needed = [max(map(len, column)) for column in zip(_HEADS, *rows, strict=True)]
    before = list(widths)
    widths[:] = map(max, needed, before or needed)
    lines = [] if widths == before else ["  ".join(map(str.ljust, _HEADS, widths)).rstrip()]
    for record, row in zip(records, rows, strict=True):
        lines.append("  ".join(map(str.ljust, row, widths)).rstrip())
        if record.retries or record.resumes:
            lines.append(
                f"  Its worker died. Retries: {record.retries}, resumes: {record.resumes}."
            )
        if record.note:
            lines.append(f"  {record.note}")
    return lines


def _row(record: RequestRecord) -> tuple[str, ...]:
    names = (record.key, record.client, record.preset or record.model, record.route)
    return (
        shown_time(record.time),
        *(one or "-" for one in names),
        str(record.status or record.phase),
        *_spent(record),
    )


def _spent(of: RequestRecord | KeyUsage) -> list[str]:
    seconds = (of.queued_seconds, of.loading_seconds, of.prompt_seconds, of.generating_seconds)
    tokens = (of.input_tokens, of.cached_tokens, of.output_tokens)
    return [
        *(f"{one:.2f} s" for one in seconds),
        *("-" if one is None else str(one) for one in tokens),
    ]
