"""`FoundModel`, a model that lies in a folder or in a store."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from llamasup.models.modelfile import Modelfile
from llamasup.models.shards import shard_paths


@dataclass(frozen=True)
class FoundModel:
    name: str
    path: Path
    aliases: tuple[str, ...] = ()
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    modelfile: Modelfile | None = None
    warnings: tuple[str, ...] = ()  # of what it runs without
    fault: str | None = None  # why it cannot be served

    @property
    def files(self) -> list[Path]:
        return [*shard_paths(self.path), *filter(None, [self.projector]), *self.adapters]

    @property
    def size(self) -> int:
        """Add up those of its files that are there, in bytes."""
        total = 0
        for path in self.files:
            with contextlib.suppress(OSError):
                total += path.stat().st_size
        return total
