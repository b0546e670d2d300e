"""Writing text without ever waiting for its reader, so that an unread pipe stalls no request."""

import contextlib
import os
import queue
import threading
from pathlib import Path

MAX_QUEUED = 2000  # writes; later ones are dropped, and counted
FLUSH_SECONDS = 2


class NonblockingWriter:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write_queued, daemon=True)
        self._writer.start()

    @classmethod
    def appending(cls, path: Path) -> "NonblockingWriter":
        return cls(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def write(self, text: str) -> None:
        if self._queue.qsize() >= MAX_QUEUED:
            self._dropped += 1
            return
        if self._dropped:
            text = f"({self._dropped} lines were dropped, as nothing was reading them)\n{text}"
            self._dropped = 0
        self._queue.put(text.encode(errors="backslashreplace"))

    def close(self) -> None:
        self._queue.put(None)
        self._writer.join(FLUSH_SECONDS)

    def _write_queued(self) -> None:
        while (data := self._queue.get()) is not None:
            with contextlib.suppress(OSError):  # a closed pipe or a full disk stops no server
                while data:
                    data = data[os.write(self._descriptor, data) :]
