"""A binary's options, with our types beside its own descriptions."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from llamasup.options import roles
from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.model import FIELD_BY_SPELLING, enum_of, marker, type_parts, words_for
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
    choices: list[str]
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
        flag.spellings,
        flag.hint,
        field,
        _type(flag, field),
        _choices(flag, field),
        _note(flag, field),
        flag.description,
    )


def _type(flag: Flag, field: str | None) -> str:
    if field and (enum := enum_of(field)):
        name = enum.__name__
    elif flag.arity == 0:
        name = "switch"
    elif field is None:
        name = "text"
    else:
        name = next(_KINDS[kind] for kind in _KINDS if kind in type_parts(field))
    return f"list of {name}" if field and marker(field, Items) else name


def _choices(flag: Flag, field: str | None) -> list[str]:
    return list(flag.choices) or (words_for(field) if field and flag.arity else [])


def _note(flag: Flag, field: str | None) -> str | None:
    if reason := roles.refusal(long_name(flag.names)):
        return f"Refused: it {reason}"
    notes = {
        roles.PROXY: "Applies to llamasup's proxy, which has its own defaults.",
        roles.LOG: "Applies to what llamasup writes.",
        roles.DOWNLOAD: "Applies to llamasup's own downloads.",
    }
    return next((note for fields, note in notes.items() if field in fields), None)
