"""What all commands share: two options, and how errors become exit statuses."""

import contextlib
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from llamasup.cli.console import Console
from llamasup.errors import InputError, LlamasupError
from llamasup.events import Level, Notice
from llamasup.system.addresses import check_hub_address

INTERRUPTED = 130

ServerPath = Annotated[
    Path | None,
    typer.Option("--server", help="The llama-server to use, instead of the pinned build."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@contextlib.contextmanager
def reporting(when_stopped: int = INTERRUPTED) -> Iterator[Console]:
    """Turn our errors into a message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    with contextlib.closing(Console()) as console:
        try:
            check_hub_address()
            yield console
        except LlamasupError as error:
            console(Notice(str(error), Level.ERROR))
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except BrokenPipeError:  # as after `| head`; typer ends quietly
            raise
        except OSError as error:
            advice = "Check permissions and free disk space; LLAMASUP_HOME moves our folders."
            console(Notice(f"{error}. {advice}", Level.ERROR))
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            console(Notice("Stopped."))
            raise typer.Exit(when_stopped) from None


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shell_line(env: Mapping[str, str], argv: Sequence[str]) -> str:
    return " ".join([*(f"{name}={shlex.quote(env[name])}" for name in env), shlex.join(argv)])
