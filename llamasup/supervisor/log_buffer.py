"""The latest log lines, kept for `llamasup logs` and the status page."""

import heapq
import itertools
import time
from collections import deque

from llamasup.events import Event, Level, Notice, WorkerLine

KEPT_NOTICES = 500
KEPT_WORKER_LINES = 2000  # apart, since a few busy seconds would push every notice out

Entry = tuple[int, float, Notice | WorkerLine]  # its number, and when it came


class LogBuffer:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._notices: deque[Entry] = deque(maxlen=KEPT_NOTICES)
        self._worker_lines: deque[Entry] = deque(maxlen=KEPT_WORKER_LINES)

    def record(self, event: Event) -> None:
        # Debugging lines may quote prompts.
        if isinstance(event, Notice | WorkerLine) and event.level < Level.DEBUG:
            kept = self._notices if isinstance(event, Notice) else self._worker_lines
            kept.append((next(self._numbers), time.time(), event))

    def entries(self, after: int, model: str | None) -> list[Entry]:
        return [
            entry
            for entry in heapq.merge(self._notices, self._worker_lines)
            if entry[0] > after and model in (None, entry[2].model)
        ]
