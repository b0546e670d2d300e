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
    hang_timeout: float | None = None  # None: it depends on the binary and the device
    keep_cache: int = 0  # bytes
    replay: bool = True
    json: bool = False


def _hosts(values: list[str]) -> tuple[str, ...]:
    read = readers.matching(r"[\w.*-]+", "a host name, without scheme or port")
    return tuple(read(host.strip()).lower() for listed in values for host in listed.split(","))


def _hang_timeout(value: str) -> float:
    seconds = readers.decimal(0)(value)
    if 0 < seconds < 1:
        raise ValueError(f"{value} is shorter than a healthy pause. Use 1 or more, or 0 for never.")
    return seconds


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
    "--hang-timeout": (
        "SECONDS",
        "Replace a worker that makes no progress for this long; 0 never does.",
        lambda values: _hang_timeout(values[-1]),
    ),
    "--keep-cache": (
        "SIZE",
        "Keep this much of prompt caches on disk, such as 2GiB. They hold conversations.",
        lambda values: readers.size(values[-1]),
    ),
    "--no-replay": ("", "End a stream that a crash cuts with an error at once.", lambda _: False),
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
            fields[name.removeprefix("--").removeprefix("no-").replace("-", "_")] = _OPTIONS[name][
                2
            ](values)
        except ValueError as error:
            faults.append(f"{name} {error}")
    return Settings(**fields), faults
