"""`llamasup service`: the systemd unit."""

from pathlib import Path
from typing import Annotated

import typer

from llamasup.cli.common import reporting

app = typer.Typer(help="Run `llamasup serve` as a systemd service.", no_args_is_help=True)

ConfigPath = Annotated[
    Path | None,
    typer.Argument(help="A config or a folder of models: the installed one, or ./llamasup.toml."),
]
ForUser = Annotated[bool, typer.Option("--user", help="Your own unit, not the system's.")]
WithSocket = Annotated[
    bool | None,
    typer.Option("--socket", help="Add a socket unit, so a restart refuses no connection."),
]
KeyFile = Annotated[
    Path | None, typer.Option("--api-key-file", help="Keys that systemd hands to the service.")
]
RunAs = Annotated[
    str | None,
    typer.Option(metavar="USER", help="By default the config's owner; for root, a made-up user."),
]
Host = Annotated[str | None, typer.Option(help="Instead of the config's.")]
Port = Annotated[int | None, typer.Option(help="Instead of the config's.")]
NoKey = Annotated[
    bool | None,
    typer.Option("--no-key", help="Let other machines in although there is no API key."),
]
Without = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Take an option or a variable of the installed unit away."),
]


@app.command()
def install(
    config: ConfigPath = None,
    user: ForUser = False,
    now: Annotated[bool, typer.Option("--now", help="Also enable it, and start it.")] = False,
    socket: WithSocket = None,
    key_file: KeyFile = None,
    no_key: NoKey = None,
    run_as: RunAs = None,
    host: Host = None,
    port: Port = None,
    without: Without = None,
) -> None:
    """Check the config, write the unit `llamasup`, and reload systemd. Earlier options stay."""
    with reporting() as console:
        from llamasup.events import Notice
        from llamasup.integrations.systemd import install as units
        from llamasup.integrations.systemd.request import UnitRequest, on_top_of_installed

        units.require_systemd(for_user=user)
        folder = units.unit_folder(for_user=user)
        given = UnitRequest(config, user, socket, key_file, no_key, run_as, host, port)
        made = units.make_units(on_top_of_installed(given, without or (), folder, console), console)
        for path in units.install(made, folder, for_user=user, now=now):
            typer.echo(path)
        systemctl = "systemctl --user" if user else "systemctl"
        step = f"It is running; see `{systemctl} status llamasup`." if now else ""
        console(Notice(step or f"Start it with `{systemctl} enable --now llamasup`."))


@app.command("print")
def print_units(
    config: ConfigPath = None,
    user: ForUser = False,
    socket: WithSocket = None,
    key_file: KeyFile = None,
    no_key: NoKey = None,
    run_as: RunAs = None,
    host: Host = None,
    port: Port = None,
    without: Without = None,
) -> None:
    """Check the config, and print what `install` would write."""
    with reporting() as console:
        from llamasup.integrations.systemd import install as units
        from llamasup.integrations.systemd.request import UnitRequest, on_top_of_installed

        folder = units.unit_folder(for_user=user)
        given = UnitRequest(config, user, socket, key_file, no_key, run_as, host, port)
        made = units.make_units(on_top_of_installed(given, without or (), folder, console), console)
        typer.echo("\n".join(made.values()), nl=False)


@app.command()
def uninstall(
    _config: Annotated[Path | None, typer.Argument(hidden=True, metavar="")] = None,
    user: ForUser = False,
) -> None:
    """Stop the service, and remove its units. Configs, models and builds stay."""
    with reporting():
        from llamasup.integrations.systemd import install as units

        units.require_systemd(for_user=user)
        removed = units.uninstall(units.unit_folder(for_user=user), for_user=user)
        typer.echo("\n".join(f"Removed {path}" for path in removed) or "It is not installed.")
