"""The command class of `run`, `serve` and `check`, whose words typer must leave alone.

Typer would pick our options out of the line, so that `--alias --allow-cpu x` named the model x,
and it would read -hf as -h -f.
"""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand
from typer.main import get_command

from llamasup.options.settings import FOR_SEVERAL_MODELS, OWN_FLAGS, setting_flag

_HELP = ("-h", "--help")


class LaunchCommand(TyperCommand):
    subject = "MODEL"
    explanation = (
        "MODEL is a GGUF file, hf:OWNER/REPO[:QUANT] or a name from `llamasup list`. OPTIONS are "
        "any of llama-server's, such as --flash-attn on -c 32k --port 8080 (`llamasup options` "
        "lists them), and these:"
    )
    hidden_settings = FOR_SEVERAL_MODELS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_missing = not args and not self.subject.startswith("[")
        if not ctx.resilient_parsing and (is_missing or any(word in _HELP for word in args)):
            typer.echo(ctx.get_help(), err=not args)
            raise typer.Exit(0 if args else 2)
        ctx.args = args
        return args

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [self.subject, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        formatter.write_text(self.explanation)
        formatter.write_paragraph()
        with formatter.indentation():
            hidden = [setting_flag(name) for name in self.hidden_settings]
            flags = (flag for flag in OWN_FLAGS if flag.names[0] not in hidden)
            formatter.write_dl([(f"{one.names[0]} {one.hint}", one.description) for one in flags])

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """Typer makes its completion items only for a parameter, so one is declared for that."""
        app = typer.Typer(add_completion=False)

        @app.command()
        def complete(word: Annotated[str, typer.Argument(autocompletion=_completions)]) -> None:
            pass

        return get_command(app).params[0].shell_complete(ctx, incomplete)


class CheckCommand(LaunchCommand):
    subject = "(MODEL | llamasup.toml | FOLDER | --all)"


class ServeCommand(LaunchCommand):
    subject = "[llamasup.toml | FOLDER | --all]"
    explanation = (
        "FOLDER holds GGUF files; without an argument, ./llamasup.toml is read. OPTIONS win over "
        "the top of the config and its [defaults]. They are any of llama-server's, such as "
        "--port 8080 -c 8k, and these:"
    )
    hidden_settings = frozenset()


def _completions(ctx: typer.Context, incomplete: str) -> list[str]:
    """From the pin's options, so that no binary is run. With none, the shell offers files."""
    from llamasup.options.flags import long_name
    from llamasup.options.generated import PINNED
    from llamasup.options.model import FIELD_BY_SPELLING, spelled, words_for
    from llamasup.options.roles import refusal

    words: list[str] = []
    if incomplete.startswith("-"):
        flags = (*OWN_FLAGS, *PINNED.values())
        words = [
            name for flag in flags if not refusal(long_name(flag.names)) for name in flag.spellings
        ]
    elif ctx.args and ctx.args[-1].startswith("-"):
        field = FIELD_BY_SPELLING.get(spelled(ctx.args[-1]))
        words = words_for(field) if field else []
    return [word for word in words if word.startswith(incomplete)]
