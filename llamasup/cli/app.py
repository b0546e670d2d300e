"""The commands and their options. The work is done elsewhere."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from llamasup.binary.backend import Backend
from llamasup.cli import reports
from llamasup.cli.common import AsJson, reporting
from llamasup.cli.launch_command import LaunchCommand

app = typer.Typer(
    help="Run llama.cpp's llama-server so that what you asked for is what runs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from llamasup.binary.pin import load_pin

        pin = load_pin()
        typer.echo(f"llamasup {version('llamasup')}, llama.cpp {pin.version} ({pin.short_commit})")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and the pin."),
    ] = False,
) -> None:
    pass


@app.command(cls=LaunchCommand)
def run(context: typer.Context) -> None:
    """Serve one model."""
    with reporting(when_stopped=0) as console:
        from llamasup.checks.plan import plan_command

        plan = plan_command(context.args, console)
        from llamasup.cli.foreground import serve_until_stopped

        console.configure(plan.options)
        serve_until_stopped(plan, console)


@app.command(cls=LaunchCommand)
def check(context: typer.Context) -> None:
    """Check what `run` would, launch nothing, and print the command."""
    with reporting() as console:
        from llamasup.checks.plan import plan_command

        plan = plan_command(context.args, console)
        typer.echo(json.dumps({"argv": plan.argv}) if plan.settings.json else shlex.join(plan.argv))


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
        builds.make_default(binary, console)
        manifest = read_manifest(binary)
        assert manifest is not None
        typer.echo(
            json.dumps({"path": str(binary), **manifest.model_dump()}) if as_json else binary
        )


# So that `options --flash-attn` and `options -hf` look those up.
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(
    reports.options
)
app.command()(reports.inspect)
app.command()(reports.doctor)


def main() -> None:
    app(prog_name="llamasup")
