"""A config's tables, and the line of each key."""

import bisect
import contextlib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.errors import Fault, InputError
from llamasup.system.files import read_text

Keys = tuple[str, ...]  # the path to a value, such as ("models", "chat", "ctx-size")

# The advice is chosen by a phrase in tomllib's error.
_ADVICE = {
    "Cannot overwrite": "Give each key once.",
    "twice": "Give each table once.",
    "Unescaped": "Write a backslash twice, or put the text in single quotes.",
    "hex value": "Write a backslash twice, or put the text in single quotes.",
}
_USUAL_ADVICE = 'Write key = value, with text in straight quotes ("32k"), and true or false bare.'


@dataclass(frozen=True)
class Discovery:
    """What else a search for models has found, by the models' names."""

    faults: Mapping[str, str]  # of the files that were left out
    warnings: Mapping[str, tuple[str, ...]]
    store_version: object = None


@dataclass(frozen=True)
class Document:
    table: Mapping[str, Any]
    folder: Path  # the base of its relative paths
    file: Path | None = None
    text: str = ""
    discovery: Discovery | None = None  # if its models were found, rather than listed by the user

    def fault(self, keys: Keys, text: str) -> Fault:
        """Put a key's place, such as `llamasup.toml:12: [models.chat] `, in front of a message."""
        is_named = bool(keys) and keys[0] in ("models", "presets", "keys")
        tables = keys[:2] if is_named else keys[:1] if len(keys) > 1 else ()
        table = f"[{'.'.join(tables)}] " if tables else ""
        line = self._line(keys) if self.file and keys else 0
        place = f"{self.file}:{line}: " if line else f"{self.file}: " if self.file else ""
        option = text.option if isinstance(text, Fault) else None
        return Fault(place + table + text, option, line=line)

    def _line(self, keys: Keys) -> int:
        """Return the key's line, or 0. tomllib keeps no positions, so this bisects the text."""
        lines = self.text.split("\n")

        def has_keys(count: int) -> bool:
            for end in range(count, len(lines) + 1):  # A value may span several lines.
                with contextlib.suppress(tomllib.TOMLDecodeError):
                    return _holds(tomllib.loads("\n".join(lines[:end])), keys)
            return False

        line = bisect.bisect_left(range(len(lines) + 1), True, key=has_keys)
        return line if line <= len(lines) else 0


def read_document(file: Path) -> Document:
    text = re.sub(r"\r\n?", "\n", read_text(file))
    try:
        return Document(tomllib.loads(text), file.absolute().parent, file, text)
    except tomllib.TOMLDecodeError as error:
        cause, _, position = str(error).rpartition(" (at ")
        line = found[0] if (found := re.search(r"\d+", position)) else text.count("\n") + 1
        advice = next((fix for word, fix in _ADVICE.items() if word in cause), _USUAL_ADVICE)
        if file.suffix in (".yaml", ".yml", ".ini"):
            advice = "`llamasup import` converts a llama-swap config or a llama-server preset."
        raise InputError(f"{file}:{line}: This is not TOML ({cause}). {advice}") from None


def _holds(table: Any, keys: Keys) -> bool:
    for key in keys:
        if not isinstance(table, dict) or key not in table:
            return False
        table = table[key]
    return True
