"""The config that an import builds up, and what the user must be told of it."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from llamasup.integrations.importers.servers import Servers
from llamasup.plan.config.policy import READERS

Table = dict[str, Any]


class Note(StrEnum):
    LEFT_OUT = "Not carried over"
    CHANGED = "Note"
    TO_FIX = "To fix"


@dataclass
class Imported:
    folder: Path  # where the other program's relative paths are taken to start
    servers: Servers = field(default_factory=Servers)
    top: Table = field(default_factory=dict)
    defaults: Table = field(default_factory=dict)  # Each model's table has these filled in.
    models: dict[str, Table] = field(default_factory=dict)
    presets: dict[str, Table] = field(default_factory=dict)
    _places: dict[tuple[Note, str], dict[str, None]] = field(default_factory=dict)

    def note(self, kind: Note, where: str, what: str) -> None:
        self._places.setdefault((kind, what), {})[where] = None

    def leave_out(self, where: str, what: str) -> None:
        self.note(Note.LEFT_OUT, where, what)

    def notes(self) -> list[str]:
        """List the notes by kind. One that holds for several models is given once."""
        return [
            f"{kind}: {', '.join(places)}: {what}"
            for wanted in Note
            for (kind, what), places in self._places.items()
            if kind is wanted
        ]

    def set_policy(self, where: str, table: Table, key: str, value: object) -> None:
        try:
            READERS[key.replace("-", "_")](value)
        except ValueError as error:
            self.leave_out(where, f"{key} {error}")
        else:
            table[key] = value

    def add_aliases(self, name: str, aliases: list[str]) -> None:
        """Give a model more names. Call it once all models and presets are known."""
        table = self.models[name]
        for alias in aliases:
            if alias in (name, *table.get("aliases", ())):
                continue
            if owner := self.owner(alias):
                if owner != name:
                    self.leave_out(name, f"the alias {alias}, which is a name of {owner}.")
            else:
                self.set_policy(name, table, "aliases", [*table.get("aliases", ()), alias])

    def owner(self, name: str) -> str | None:
        """Return the model that answers to this name."""
        if name in self.presets:
            return str(self.presets[name]["model"])
        models = self.models.items()
        return next((own for own, one in models if name in (own, *one.get("aliases", ()))), None)
