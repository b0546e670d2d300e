"""Watching the GGUF files that a worker has loaded.

llama-server maps them. So writing to one changes its answers at once, while replacing one by
renaming changes nothing until it loads them again.
"""

import contextlib
import functools
import time
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path

from llamasup.errors import InputError
from llamasup.models.gguf import read_header
from llamasup.system.files import Stamp, is_open_for_writing, stamp

QUIET_SECONDS = 2  # A file that has changed is loaded only after this long without a write.
RECENT_SECONDS = 600  # For an older file, the search for a writer is not worth its time.

Weights = Mapping[Path, Stamp | None]


class Change(Enum):
    OVERWRITTEN = auto()
    REPLACED = auto()
    REMOVED = auto()


class BeingWritten(Exception):
    """Its argument is the file's name. Clients are told of it, so that is without the folder."""


def changes(loaded: Weights) -> dict[Path, Change]:
    found = {}
    for path, then in loaded.items():
        if (now := stamp(path)) == then:
            continue
        if now is None or then is None or now.inode != then.inode:
            found[path] = Change.REPLACED if now else Change.REMOVED
        else:
            found[path] = Change.OVERWRITTEN
    return found


def settled(checked: Weights) -> Weights:
    """Return the files' stamps as they are now, or raise `BeingWritten`. This blocks."""
    stamps = {path: stamp(path) for path in checked}
    for path, now in stamps.items():
        age = time.time() - now.modified_ns / 1e9 if now else RECENT_SECONDS
        if now and now != checked[path] and (0 <= age < QUIET_SECONDS or not _is_whole(path)):
            raise BeingWritten(path.name)
        if now != checked[path] or age < RECENT_SECONDS:
            _require_no_writer(path, now)
    return stamps


def _is_whole(path: Path) -> bool:
    """A writer that we cannot see may pause, as in a copy over a network."""
    with contextlib.suppress(InputError):
        return bool(read_header(path))
    return False


@functools.lru_cache(256)
def _require_no_writer(path: Path, _: Stamp | None) -> None:
    """A good result is cached, since any later write changes the stamp."""
    if is_open_for_writing(path):
        raise BeingWritten(path.name)
