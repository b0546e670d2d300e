"""llamasup's own options. They share a command line, and so a parser, with llama-server's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.options import readers
from llamasup.options.flags import Flag, Flags


@dataclass(frozen=True)
class Settings:
    server: Path | None = None
    allow_cpu: bool = False
    allowed_hosts: tuple[str, ...] = ()
    drain_timeout: float = 30
    json: bool = False


def _hosts(values: list[str]) -> tuple[str, ...]:
    read = readers.matching(r"[\w.*-]+", "a host name, without scheme or port")
    return tuple(read(host.strip()).lower() for listed in values for host in listed.split(","))


# By spelling: the value's hint, the help, and how to read all the values that were given.
_OPTIONS: dict[str, tuple[str, str, Callable[[list[str]], object]]] = {
    "--server": (
        "PATH",
        "The llama-server to use, instead of the pinned build.",
        lambda values: readers.path(values[-1]),
    ),
    "--allow-cpu": ("", "Run on the CPU if there is no GPU to use.", lambda _: True),
    "--allowed-hosts": ("NAMES", "More host names that clients may use.", _hosts),
    "--drain-timeout": (
        "SECONDS",
        f"How long requests may go on after a stop ({Settings.drain_timeout}).",
        lambda values: readers.decimal(0)(values[-1]),
    ),
    "--json": ("", "Print the result as JSON.", lambda _: True),
}
OWN_FLAGS = Flags(
    Flag((name,), arity=int(bool(hint)), hint=hint, description=description)
    for name, (hint, description, _) in _OPTIONS.items()
)


def read_settings(given: Mapping[str, list[str]]) -> tuple[Settings, list[str]]:
    fields: dict[str, Any] = {}
    faults = []
    for name, values in given.items():
        try:
            fields[name.removeprefix("--").replace("-", "_")] = _OPTIONS[name][2](values)
        except ValueError as error:
            faults.append(f"{name} {error}")
    return Settings(**fields), faults
