"""A worker's output. It is always read, because a full pipe freezes inference."""

import asyncio
import re
import time
from collections import deque
from typing import cast

from llamasup.events import Level, Listener, WorkerLine
from llamasup.plan.worker_spec import WorkerSpec

TAIL_LINES = 200
LINE_BYTES = 16 << 10  # the rest of a longer line is dropped
REST_SECONDS = 0.02  # between two reads
BUSY_BYTES = 16 << 10  # the least that a pipe holds; after so much, more is read at once

WITHHELD = "[The rest is not logged, as it may quote a prompt. The client got it; -v logs it.]"
ABORT = re.compile(r"GGML_ASSERT|^\S+\.(?:c|cpp|cu):\d+: |^ +what\(\): ")
# After these, a warning or an error quotes a request or an answer, maybe over several lines.
_QUOTING = re.compile(
    r"got (another )?exception:|unparsed .{1,40} output:|anthropic string not as expected:"
    r"|task id = \d+, error: Failed to parse input|grammar sampler for grammar:"
    r"|error parsing grammar:"
)
_LINE = re.compile(r"^(?:\d+\.\d\d\.\d{3}\.\d{3} ([DIWE]) )?(.*)", re.MULTILINE)
_COLOUR = re.compile(r"\033\[[\d;]*m")
_LEVELS = {"D": Level.DEBUG, "": Level.INFO, "W": Level.WARNING, "E": Level.ERROR}
# This warning is untrue of the list options that we repeat, whose values add up.
_FALSE_ALARM = "specified multiple times, use comma-separated values"
# It warns of these whenever a prompt was cached whole.
_ROUTINE = re.compile("need to evaluate at least 1 token|n_past was set to")


class WorkerLog(asyncio.Protocol):
    def __init__(self, spec: WorkerSpec, model: str, listener: Listener) -> None:
        self.tail: deque[WorkerLine] = deque(maxlen=TAIL_LINES)
        self.ended = asyncio.Event()
        self.missed_a_peer = False
        self._secrets = spec.secrets
        # Only a verbose log may hold what clients sent.
        self._verbose = spec.options.verbose or (spec.options.verbosity or 0) >= Level.DEBUG
        self._listener = listener
        self._model = model
        self._partial = b""
        self._in_a_quote = False
        self._last_read = 0.0
        self._may_rest = True
        self._pipe: asyncio.ReadTransport | None = None
        self._rest: asyncio.TimerHandle | None = None

    def read_to_the_end(self) -> None:
        """Read without pauses from now on, since the next worker's start may wait for the end."""
        self._may_rest = False
        self._read_on()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipe = cast(asyncio.ReadTransport, transport)

    def data_received(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:LINE_BYTES]
        if lines:
            self._read(b"\n".join([line[:LINE_BYTES] for line in lines]))
        # A request makes ten lines. Waking for each would cost more than relaying the request.
        earlier, self._last_read = self._last_read, time.monotonic()
        is_a_run = self._last_read - earlier < 2 * REST_SECONDS
        if self._pipe and self._may_rest and is_a_run and len(data) < BUSY_BYTES:
            self._pipe.pause_reading()
            self._rest = asyncio.get_running_loop().call_later(REST_SECONDS, self._read_on)

    def connection_lost(self, exc: Exception | None) -> None:
        self._read(self._partial)
        self.ended.set()

    def _read_on(self) -> None:
        if self._rest and self._pipe and not self._pipe.is_closing():
            self._rest.cancel()
            self._pipe.resume_reading()
        self._rest = None

    def _read(self, raw: bytes) -> None:
        """Pass on whole lines. They are cleaned together, which costs less than one by one."""
        lines = raw.decode(errors="replace")
        if "\033" in lines:
            lines = _COLOUR.sub("", lines)
        for secret in self._secrets:
            lines = lines.replace(secret, "***")
        self.missed_a_peer |= "Failed to connect to " in lines
        for letter, text in _LINE.findall(lines):
            if not (text := text.rstrip()) or _FALSE_ALARM in text:
                continue
            if letter == "I":
                line, self._in_a_quote = WorkerLine(text, Level.INFO, model=self._model), False
            elif letter or not self._in_a_quote or ABORT.search(text):
                line = self._without_quotes(text, _LEVELS[letter], has_prefix=bool(letter))
            else:
                continue
            self.tail.append(line)
            self._listener(line)

    def _without_quotes(self, text: str, level: Level, *, has_prefix: bool) -> WorkerLine:
        if level is Level.WARNING and _ROUTINE.search(text):
            level = Level.INFO
        may_quote = not (self._verbose or (has_prefix and level >= Level.INFO))
        quote = _QUOTING.search(text) if may_quote else None
        self._in_a_quote = quote is not None
        text = f"{text[: quote.end()]} {WITHHELD}" if quote else text
        return WorkerLine(text, level, model=self._model)
