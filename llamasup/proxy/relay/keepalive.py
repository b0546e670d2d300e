"""Pings for a stream that has nothing to say, so that no client or reverse proxy gives up on it."""

import asyncio
import time

from llamasup.proxy.http.response import ResponseWriter

PING_SECONDS = 30  # --sse-ping-interval's own
AFTER_A_CUT_SECONDS = 2


class Keepalive:
    """The first ping sends the headers, so an error that comes sooner keeps its HTTP status."""

    def __init__(self, writer: ResponseWriter, seconds: float) -> None:
        self._writer = writer
        self._seconds = seconds
        self._since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None  # Most streams end before they need a task.
        self._task: asyncio.Task[None] | None = None
        self._wait()

    def hurry(self) -> None:
        """Ping more often from now on, since a client that had tokens may expect more soon."""
        self.close()
        self._seconds = min(self._seconds, AFTER_A_CUT_SECONDS)
        self._wait()

    def close(self) -> None:
        for pending in (self._timer, self._task):
            if pending:
                pending.cancel()
        self._timer = self._task = None

    @property
    def _left(self) -> float:
        return max(self._since, self._writer.written_at) + self._seconds - time.monotonic()

    def _wait(self) -> None:
        if self._seconds > 0:
            self._timer = asyncio.get_running_loop().call_later(max(self._left, 0), self._wake)

    def _wake(self) -> None:
        self._task = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        if self._left <= 0:
            if not self._writer.started:
                await self._writer.start_stream()
            await self._writer.ping()
            self._since = time.monotonic()
        self._wait()
