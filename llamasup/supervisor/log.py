"""A worker's output. It is always read, because a full pipe freezes inference."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Sequence

from llamasup.events import Level, Listener, WorkerLine

TAIL_LINES = 200
LINE_BYTES = 16 << 10  # the rest of a longer line is dropped

ABORT = re.compile(r"GGML_ASSERT|^\S+\.(?:c|cpp|cu):\d+: |^ +what\(\): ")
# After these, a warning or an error quotes a request or an answer, maybe over several lines.
_QUOTING = re.compile(
    r"got (another )?exception:|unparsed .{1,40} output:|anthropic string not as expected:"
    r"|task id = \d+, error: Failed to parse input|grammar sampler for grammar:"
    r"|error parsing grammar:"
)
_PREFIX = re.compile(r"\d+\.\d\d\.\d{3}\.\d{3} ([DIWE]) ")
_COLOUR = re.compile(r"\033\[[\d;]*m")
_LEVELS = {"D": Level.DEBUG, "I": Level.INFO, "W": Level.WARNING, "E": Level.ERROR}
# Untrue of the list options that we repeat: their values add up.
_FALSE_ALARM = "specified multiple times, use comma-separated values"


class WorkerLog(asyncio.Protocol):
    def __init__(
        self,
        secrets: Sequence[str],
        listener: Listener,
        on_output: Callable[[], None],
        *,
        verbose: bool,
    ) -> None:
        """Only a `verbose` log may hold what clients sent."""
        self._verbose = verbose
        self._in_a_quote = False
        self.tail: deque[WorkerLine] = deque(maxlen=TAIL_LINES)
        self.ended = asyncio.Event()
        self._secrets = secrets
        self._listener = listener
        self._on_output = on_output
        self._partial = b""

    def data_received(self, data: bytes) -> None:
        self._on_output()
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:LINE_BYTES]
        for line in lines:
            self._record(line[:LINE_BYTES])

    def connection_lost(self, exc: Exception | None) -> None:
        self._record(self._partial)
        self.ended.set()

    def _record(self, raw: bytes) -> None:
        text = _COLOUR.sub("", raw.decode(errors="replace")).rstrip()
        if not text or _FALSE_ALARM in text:
            return
        for secret in self._secrets:
            text = text.replace(secret, "***")
        level = Level.INFO
        if prefix := _PREFIX.match(text):
            text, level = text[prefix.end() :], _LEVELS[prefix[1]]
        elif self._in_a_quote and not ABORT.search(text):
            return
        quote = None if self._verbose or (prefix and level >= Level.INFO) else _QUOTING.search(text)
        self._in_a_quote = quote is not None
        line = WorkerLine(f"{text[: quote.end()]} (left out)" if quote else text, level)
        self.tail.append(line)
        self._listener(line)
