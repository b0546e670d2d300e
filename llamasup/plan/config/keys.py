"""Reading a config's [keys.NAME] tables. No fault quotes a key."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

from llamasup.errors import Fault
from llamasup.options import readers
from llamasup.plan.config.document import Document, Keys
from llamasup.plan.config.policy import model_names
from llamasup.plan.config.tables import named_tables
from llamasup.plan.keys import Key, Priority, digest_of

MAX_GROUP_LENGTH = 100


def read_keys(document: Document, names: Mapping[str, str], faults: list[Fault]) -> list[Key]:
    """`names` leads from each name that a request may give to its model's or preset's own."""
    keys: dict[bytes, Key] = {}
    for name, table in named_tables("keys", document, faults):
        key = _read_key(name, table, names, document, faults)
        if key and (first := keys.setdefault(key.digest, key)) is not key:
            text = f"This is the same key as {first.name}'s. Make one with `llamasup key`."
            faults.append(document.fault(("keys", name), text))
    return list(keys.values())


def _read_key(
    name: str,
    table: Mapping[str, Any],
    names: Mapping[str, str],
    document: Document,
    faults: list[Fault],
) -> Key | None:
    at: Keys = ("keys", name)
    values: dict[str, Any] = {"admin": False}
    given = [str(setting).replace("_", "-") for setting in table]
    for (written, value), setting in zip(table.items(), given, strict=True):
        try:
            if setting not in _READERS:
                raise ValueError(_unknown(setting))
            field, read = _READERS[setting]
            values[field] = read(value)
            if field == "models":
                values[field] = _own_names(values[field], names)
        except ValueError as error:
            shown = setting if setting in _READERS or _nearest(setting) else "A setting"
            faults.append(document.fault((*at, written), f"{shown} {error}"))
    if given.count("key") + given.count("key-sha256") != 1:
        text = "Give one of key and key-sha256. `llamasup key NAME` makes a whole table."
        faults.append(document.fault(at, text))
    return Key(name=name, **values) if "digest" in values else None


def _key(value: object) -> bytes:
    return digest_of(readers.credential(value).encode())


def _digest(value: object) -> bytes:
    if not (isinstance(value, str) and re.fullmatch(r"[0-9a-fA-F]{64}", value.strip())):
        raise ValueError("is not 64 hexadecimal digits. For the key itself, write key = ....")
    return bytes.fromhex(value)


def _priority(value: object) -> Priority:
    try:
        return Priority[str(value).strip().upper()]
    except KeyError:
        raise ValueError(f'{value!r} is unknown. Write "low", "normal" or "high".') from None


def _group(value: object) -> str:
    if not (isinstance(value, str) and 0 < len(value.strip()) <= MAX_GROUP_LENGTH):
        raise ValueError(f'is not a name of 1 to {MAX_GROUP_LENGTH} characters, such as "team".')
    return value.strip()


def _own_names(listed: tuple[str, ...], names: Mapping[str, str]) -> frozenset[str]:
    if not listed:
        raise ValueError("is empty. Name some, or leave it out to allow all.")
    if unknown := [name for name in listed if name not in names]:
        raise ValueError(
            f"names {unknown[0]!r}, which is unknown. Choose from: {', '.join(names)}."
        )
    return frozenset(names[name] for name in listed)


def _nearest(setting: str) -> list[str]:
    return difflib.get_close_matches(setting, _READERS, n=1)


def _unknown(setting: str) -> str:
    if nearest := _nearest(setting):
        return f"is not a setting of a key. Did you mean {nearest[0]}?"
    return f"here is unknown. A key has: {', '.join(_READERS)}."


_READERS: dict[str, tuple[str, Callable[[object], object]]] = {
    "key": ("digest", _key),
    "key-sha256": ("digest", _digest),
    "models": ("models", model_names),
    "admin": ("admin", readers.switch),
    "priority": ("priority", _priority),
    "max-running": ("max_running", readers.whole(1)),
    "requests-per-minute": ("requests_per_minute", readers.whole(1)),
    "cache-group": ("cache_group", _group),
}
