"""The commands and their options. The work is done elsewhere."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.binary.backend import Backend
from llamasup.cli import reports
from llamasup.cli.common import AsJson, ServerPath, reporting
from llamasup.cli.completion import WithServerOptions, complete_value
from llamasup.cli.console import Console

if TYPE_CHECKING:
    from llamasup.checks.plan import Plan

DRAIN_SECONDS = 30

app = typer.Typer(
    help="Run llama.cpp's llama-server so that what you asked for is what runs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# These commands have no short options, since -h would also match llama-server's -hf.
_WITH_SERVER_OPTIONS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL [LLAMA-SERVER OPTIONS]",
        help="A GGUF file or hf:OWNER/REPO[:QUANT], and any of llama-server's options, "
        "such as --flash-attn on -c 32k --port 8080.",
        show_default=False,
        autocompletion=complete_value,
    ),
]
AllowCpu = Annotated[
    bool, typer.Option("--allow-cpu", help="Run on the CPU if there is no GPU to use.")
]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option(metavar="NAMES", help="More host names that clients may use, comma-separated."),
]
DrainTimeout = Annotated[
    int,
    typer.Option(min=0, metavar="SECONDS", help="How long running requests may take after a stop."),
]


@app.command(cls=WithServerOptions, context_settings=_WITH_SERVER_OPTIONS)
def run(
    context: typer.Context,
    words: Words = None,
    server: ServerPath = None,
    allow_cpu: AllowCpu = False,
    allowed_hosts: AllowedHosts = None,
    drain_timeout: DrainTimeout = DRAIN_SECONDS,
) -> None:
    """Serve one model."""
    with reporting(when_stopped=0) as console:
        plan = _plan(context, words, server, allow_cpu, allowed_hosts, console)
        from llamasup.cli.foreground import serve_until_stopped

        console.configure(plan.options)
        serve_until_stopped(plan, drain_timeout, console)


@app.command(cls=WithServerOptions, context_settings=_WITH_SERVER_OPTIONS)
def check(
    context: typer.Context,
    words: Words = None,
    server: ServerPath = None,
    allow_cpu: AllowCpu = False,
    allowed_hosts: AllowedHosts = None,
    drain_timeout: DrainTimeout = DRAIN_SECONDS,  # so that any `run` line can be checked
    as_json: AsJson = False,
) -> None:
    """Check what `run` would, launch nothing, and print the command."""
    with reporting() as console:
        argv = _plan(context, words, server, allow_cpu, allowed_hosts, console).argv
    typer.echo(json.dumps({"argv": argv}) if as_json else shlex.join(argv))


@app.command()
def build(
    backend: Annotated[
        Backend, typer.Option(case_sensitive=False, help="auto uses the GPU if there is one.")
    ] = Backend.AUTO,
    source: Annotated[
        Path | None,
        typer.Option(metavar="DIR|ARCHIVE", help="The pinned source, instead of downloading it."),
    ] = None,
    cmake_arg: Annotated[
        list[str] | None,
        typer.Option("-D", "--cmake-arg", metavar="NAME=VALUE", help="An extra CMake variable."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", min=1, help="Compilers at once; by default, what fits."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build again, even if cached.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build the pinned llama-server, and print its path."""
    with reporting() as console:
        from llamasup.binary import build as builds
        from llamasup.binary.manifest import read_manifest
        from llamasup.binary.pin import load_pin
        from llamasup.binary.recipe import parse_definitions

        definitions = parse_definitions(cmake_arg or [])
        request = builds.BuildRequest(backend, source, definitions, jobs, force)
        binary = builds.build(load_pin(), request, console)
        builds.make_default(binary)
    manifest = read_manifest(binary)
    assert manifest is not None
    typer.echo(json.dumps({"path": str(binary), **manifest.model_dump()}) if as_json else binary)


for report in (reports.options, reports.inspect, reports.doctor):
    app.command()(report)


def _plan(
    context: typer.Context,
    words: list[str] | None,
    server: Path | None,
    allow_cpu: bool,
    allowed_hosts: list[str] | None,
    console: Console,
) -> "Plan":
    if not words or "-h" in words:
        typer.echo(context.get_help(), err=not words)
        raise typer.Exit(0 if words else 2)
    from llamasup.checks.plan import Settings, plan_command

    hosts = tuple(host.strip() for listed in allowed_hosts or [] for host in listed.split(","))
    own = [name for option in context.command.params for name in option.opts if name[0] == "-"]
    return plan_command(words, own, Settings(server, allow_cpu, hosts), console)


def main() -> None:
    app(prog_name="llamasup")
