"""Parsing `tune`'s command line: its own three options, and those of `run`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.binary.locate import find_server
from llamasup.binary.probe import read_flags
from llamasup.errors import InputError
from llamasup.options import readers
from llamasup.options.argv import CommandLine, parse_words
from llamasup.options.flags import Flag, Flags
from llamasup.options.generated import PINNED
from llamasup.options.model import Options
from llamasup.options.settings import FOR_SEVERAL_MODELS, setting_flag
from llamasup.options.slots import DEFAULT_SLOTS

MAX_CLIENTS = 256  # llama-server has no more slots than this.
SHORTEST_MINUTES, LONGEST_MINUTES = 0.01, 24 * 60


@dataclass(frozen=True)
class Request:
    options: Options
    settings: dict[str, Any]  # the fields of `Settings` that were given
    clients: int = DEFAULT_SLOTS
    minutes: float = 5
    write: Path | None = None


_READERS: dict[str, Callable[[object], Any]] = {
    "--clients": readers.whole(1, MAX_CLIENTS),
    "--minutes": readers.decimal(SHORTEST_MINUTES, LONGEST_MINUTES),
    "--write": readers.path,
}


def read_request(argv: Sequence[str]) -> Request:
    """Raise InputError with all the faults at once."""
    line = _parse(argv, Flags(PINNED.values()))
    if line.faults and (found := find_server(line.settings.server)):
        line = _parse(argv, read_flags(found[0]))  # Another binary may have more options.
    faults: list[str] = list(line.faults)
    faults += (
        f"{setting_flag(name)} is for several models, and tune measures one. Leave it out."
        for name in sorted(FOR_SEVERAL_MODELS & line.own.keys())
    )
    extra: dict[str, Any] = dict(line.options.extra)
    own = {}
    for flag in filter(extra.__contains__, _READERS):
        try:
            own[flag.removeprefix("--")] = _READERS[flag](extra.pop(flag)[-1])
        except ValueError as error:
            faults.append(f"{flag} {error}")
    if faults:
        raise InputError(*faults)
    return Request(line.options.replace(extra=extra), line.own, **own)


def _parse(argv: Sequence[str], flags: Flags) -> CommandLine:
    """Our options are parsed as if the binary had them, so they come back in `extra`."""
    return parse_words(argv, Flags([*flags, *(Flag((name,), arity=1) for name in _READERS)]))
