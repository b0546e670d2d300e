"""Watching the GGUF files that a worker has loaded.

llama-server maps them. So writing to one changes its answers at once, while replacing one by
renaming changes nothing until it loads them again.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path

from llamasup.errors import InputError
from llamasup.models.gguf import read_header
from llamasup.system import inotify
from llamasup.system.files import Stamp, is_open_for_writing, stamp

QUIET_SECONDS = 2  # A file that has changed is loaded only after this long without a write.
RECENT_SECONDS = 600  # For an older file, the search for a writer is not worth its time.

Weights = Mapping[Path, Stamp | None]
Events = dict[Path, list[int]]


class Change(Enum):
    OVERWRITTEN = auto()
    REPLACED = auto()
    REMOVED = auto()


class BeingWritten(Exception):
    """Its argument is the file's name. Clients are told of it, so that is without the folder."""


class Watcher:
    """Tells what has happened to the files since they had these stamps.

    A new modification time counts as a write, unless the kernel has reported that it was only set.
    """

    def __init__(self, loaded: Weights) -> None:
        self._stamps = dict(loaded)
        self._inotify = inotify.Inotify(loaded)
        self._unexplained: Events = {}  # events that may be newer than the stamps

    def changes(self) -> dict[Path, Change]:
        found = {}
        earlier, self._unexplained = self._unexplained, {}
        events = _joined(earlier, self._inotify.read())
        for path, then in self._stamps.items():
            if inotify.MODIFY in events.get(path, ()):  # whatever its name and its time are now
                found[path] = Change.OVERWRITTEN
            elif (now := stamp(path)) == then:
                continue
            elif now is None or then is None or now.inode != then.inode:
                found[path] = Change.REPLACED if now else Change.REMOVED
            elif now.size == then.size and self._was_only_touched(path, events):
                self._stamps[path] = now
            else:
                found[path] = Change.OVERWRITTEN
        return found

    def close(self) -> None:
        self._inotify.close()

    def _was_only_touched(self, path: Path, events: Events) -> bool:
        # A write is reported when it has ended, so a writer that is still at work is sought first.
        if is_open_for_writing(path):
            return False
        self._unexplained = _joined(self._unexplained, self._inotify.read())
        kinds = _joined(events, self._unexplained).get(path, [])
        # A write through a mapping shows only as a close. `touch` sets the time before it closes.
        pairs = itertools.pairwise([0, *kinds])
        return (
            inotify.ATTRIB in kinds
            and inotify.MODIFY not in kinds
            and all(one == inotify.ATTRIB for one, then in pairs if then == inotify.CLOSE_WRITE)
        )


def _joined(first: Events, second: Events) -> Events:
    return {path: [*first.get(path, ()), *second.get(path, ())] for path in {*first, *second}}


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
