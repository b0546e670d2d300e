"""A binary's options, with our types beside its own descriptions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import SecretStr

from llamasup.options import roles
from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.model import FIELD_BY_SPELLING, enum_of, marker, type_parts
from llamasup.options.readers import LogitBias, ScaledFile
from llamasup.options.values import Items

_KINDS: dict[object, str] = {
    bool: "on or off",
    Path: "path",
    int: "integer",
    float: "number",
    SecretStr: "secret",
    ScaledFile: "FILE:SCALE",
    LogitBias: "TOKEN+BIAS",
    str: "text",
}


@dataclass(frozen=True)
class Entry:
    spellings: tuple[str, ...]
    hint: str
    field: str | None  # in `Options`; None for one that goes through `extra`
    type: str
    note: str | None  # how llamasup treats it, unless it is simply passed on
    description: str


def entries(flags: Flags, word: str = "") -> list[Entry]:
    """The options with this word in a name or the description; those named after it first."""
    wanted = word.lower().replace("_", "-")

    def is_named(flag: Flag) -> bool:
        return any(wanted in name.lower() for name in flag.spellings)

    def is_described(flag: Flag) -> bool:
        return wanted in " ".join(flag.description.lower().replace("_", "-").split())

    found = [flag for flag in flags.live if is_named(flag) or is_described(flag)]
    return [_entry(flag) for flag in sorted(found, key=lambda flag: not is_named(flag))]


def _entry(flag: Flag) -> Entry:
    field = next((FIELD_BY_SPELLING[n] for n in flag.spellings if n in FIELD_BY_SPELLING), None)
    return Entry(
        flag.spellings, flag.hint, field, _type(flag, field), _note(flag, field), flag.description
    )


def _type(flag: Flag, field: str | None) -> str:
    if field and (enum := enum_of(field)):
        name = enum.__name__
    elif flag.arity == 0:
        name = "switch"
    elif field is None:
        name = "text"
    else:
        parts = type_parts(field)
        keywords = [
            word for part in parts if get_origin(part) is Literal for word in get_args(part)
        ]
        name = " or ".join([next(_KINDS[kind] for kind in _KINDS if kind in parts), *keywords])
    return f"list of {name}" if field and marker(field, Items) else name


def _note(flag: Flag, field: str | None) -> str | None:
    if reason := roles.refusal(long_name(flag.names)):
        return f"Refused: it {reason}"
    notes = {
        roles.PROXY: "Applies to llamasup's proxy, which has its own defaults.",
        roles.LOG: "Applies to what llamasup writes.",
        roles.DOWNLOAD: "Applies to llamasup's own downloads.",
    }
    return next((note for fields, note in notes.items() if field in fields), None)
