"""Hearing from Linux what is done to some files. Elsewhere, nothing is ever heard."""

import ctypes
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x2, 0x4, 0x8, 0x20
_EVENT = struct.Struct("iIII")  # The events of a file, unlike a folder's, have no name after them.
_EVENTS_IN_A_READ = 256
_OVERFLOW = -1  # in place of a watch


class Inotify:
    """The kernel bounds the events that wait, by fs.inotify.max_queued_events."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._file = None
        self._watches: dict[Path, int] = {}
        if sys.platform != "linux":
            return
        libc = ctypes.CDLL(None)
        if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self._file = os.fdopen(descriptor, "rb", buffering=0)
            kinds = MODIFY | ATTRIB | CLOSE_WRITE | OPEN
            for path in paths:
                self._watches[path] = libc.inotify_add_watch(descriptor, bytes(path), kinds)

    def read(self) -> dict[Path, list[int]]:
        """Return each file's events since the last call, or none at all if some were lost."""
        events = defaultdict(list)
        while self._file and (data := self._file.read(_EVENTS_IN_A_READ * _EVENT.size)):
            for watch, kind, _, _ in _EVENT.iter_unpack(data):
                events[watch].append(kind)
        if not events or _OVERFLOW in events:
            return {}
        return {path: events[watch] for path, watch in self._watches.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
