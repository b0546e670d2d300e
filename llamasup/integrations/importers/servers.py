"""The binaries that an import reads options against. Nothing is built for it."""

from collections.abc import Mapping
from pathlib import Path

from llamasup.binary.locate import Binary, describe, find_server
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED


class Servers:
    def __init__(self) -> None:
        self._known: dict[object, Binary] = {}

    def binary(self, named: Path | None, env: Mapping[str, str]) -> Binary | None:
        """Describe the binary that `serve` would use, or return None if it would build one."""
        if (found := find_server(named)) is None:
            return None
        key = found[0], frozenset(env.items())
        if key not in self._known:
            self._known[key] = describe(found[0], env)
        return self._known[key]

    def flags(self, named: Path | None, env: Mapping[str, str]) -> Flags:
        binary = self.binary(named, env)
        return binary.flags if binary else Flags(PINNED.values())
