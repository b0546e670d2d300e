"""What `service install` is asked for, on top of what the installed unit was asked for."""

import dataclasses
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.binary.build import BINARY_NAME
from llamasup.binary.manifest import read_manifest
from llamasup.errors import InputError
from llamasup.events import Listener, Notice
from llamasup.integrations.systemd import unit
from llamasup.integrations.systemd.variables import is_carried
from llamasup.plan.access import KEYS_CREDENTIAL
from llamasup.system.files import read_text


@dataclass(frozen=True)
class UnitRequest:
    """Each field is named after its option. None stands for one that was not given."""

    config: Path | None = None
    user: bool = False
    socket: bool | None = None
    api_key_file: Path | None = None
    no_key: bool | None = None
    run_as: str | None = None
    host: str | None = None
    port: int | None = None


_REMOVABLE = ("api-key-file", "no-key", "socket", "host", "port", "run-as")


def on_top_of_installed(
    request: UnitRequest, without: Sequence[str], folder: Path, listener: Listener
) -> UnitRequest:
    """Add the installed unit's options, except for those that `without` names.

    Its variables go into our environment, where the checks and the new unit find them.
    """
    options, variables = _read_installed(folder / unit.SERVICE, for_user=request.user)
    for name in without:
        if name.lstrip("-") in _REMOVABLE:
            if getattr(request, field := name.lstrip("-").replace("-", "_")) is not None:
                raise InputError(f"{_flag(field)} is both given and taken away. Leave one out.")
            options.pop(field, None)
        elif name in variables or name in os.environ:
            variables.pop(name, None)
            os.environ.pop(name, None)
        else:
            names = ", ".join([*_REMOVABLE, *variables])
            raise InputError(f"--without {name} is not in the unit. Choose from: {names}.")
    if request.api_key_file:  # Otherwise the door would open once that is taken away.
        options.pop("no_key", None)
    options = {name: one for name, one in options.items() if getattr(request, name) is None}
    variables = {name: one for name, one in variables.items() if name not in os.environ}
    os.environ.update(variables)
    if kept := [*(_shown(name, one) for name, one in options.items()), *variables]:
        text = f"Kept from the installed unit: {', '.join(kept)}."
        listener(Notice(f"{text} --without NAME takes an option or a variable away."))
    return dataclasses.replace(request, **options)


def _read_installed(path: Path, *, for_user: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Return its fields of `UnitRequest`, and the variables that it got from its installer."""
    if not (path.exists() and (text := read_text(path)).startswith(unit.MARK)):
        return {}, {}
    if not text.startswith(f"{unit.MARK}, format {unit.FORMAT}."):
        raise InputError(f"{path} is from a newer llamasup. Upgrade, or uninstall the service.")
    variables = dict(word.partition("=")[::2] for word in unit.words(text, "Environment"))
    options = _serve_options(unit.words(text, "ExecStart"))
    if options is None or "LLAMA_API_KEY" in variables or unit.values(text, "EnvironmentFile"):
        raise InputError(
            f"{path} has been edited, and a new unit would lose that. Move the changes to the "
            "config or to `systemctl edit`, or run `llamasup service uninstall` first."
        )
    for name, _, source in (one.partition(":") for one in unit.values(text, "LoadCredential")):
        if name == KEYS_CREDENTIAL:
            options["api_key_file"] = Path(source)
    if keys := variables.get("LLAMA_ARG_API_KEY_FILE"):
        options["api_key_file"] = Path(keys)
    if unit.SOCKET in unit.words(text, "Requires"):
        options["socket"] = True
    for user in unit.values(text, "User"):
        options["run_as"] = user
    return options, {
        name: value
        for name, value in variables.items()
        if is_carried(name, for_user=for_user) or (name == "LLAMASUP_SERVER" and _is_chosen(value))
    }


def _serve_options(command: list[str]) -> dict[str, Any] | None:
    """Return None for a command that `install` cannot have written."""
    words = iter(command[command.index("serve") + 1 :] if "serve" in command else ())
    try:
        options: dict[str, Any] = {"config": Path(next(words))}
        for word in words:
            if word == "--no-key":
                options["no_key"] = True
            elif word == "--host":
                options["host"] = next(words)
            elif word == "--port":
                options["port"] = int(next(words))
            elif word == "--control-socket":
                next(words)
            else:
                return None
    except (StopIteration, ValueError):
        return None
    return options


def _is_chosen(server: str) -> bool:
    """A server that we built, or found on PATH, is looked for again, as an upgrade moves it."""
    was_found = read_manifest(Path(server)) or server == shutil.which(BINARY_NAME)
    return Path(server).exists() and not was_found


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _shown(field: str, value: object) -> str:
    words = [] if field == "config" else [_flag(field)]
    return shlex.join(words if value is True else [*words, str(value)])
