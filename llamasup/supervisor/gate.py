"""The queue between requests and workers: the only place where a request waits for us.

Requests go in the order of their admission. One that was running when a worker died is a suspect,
and is given the next worker alone. If that one dies too, we know why, and nobody else is hurt.
"""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from llamasup.errors import LlamasupError
from llamasup.supervisor.worker import Worker

MAX_REQUESTS = 1000  # llama-server has a thread for each, and starves soon after this many
SHUTTING_DOWN = "The server is shutting down."


class Unavailable(LlamasupError):
    """The model cannot take this request. The message is for the client."""


@dataclass(eq=False)
class Lease:
    """A request's claim, from its admission to its last byte."""

    order: int
    suspect: bool = False
    worker: Worker | None = None
    turn: asyncio.Future[None] | None = None


class Gate:
    def __init__(self) -> None:
        self.closed: str | None = None  # why no more requests are admitted
        self.admitted = 0
        self.uses = 0  # how often a worker has been lent
        self._worker: Worker | None = None
        self._broken: str | None = None
        self._orders = itertools.count()
        self._waiting: list[Lease] = []
        self._users: dict[Worker, int] = {}
        self._on_trial: Lease | None = None
        self._released = asyncio.Event()

    @property
    def is_serving(self) -> bool:
        return not self.closed and self._worker is not None and not self._worker.has_ended

    def route_to(self, worker: Worker | None) -> None:
        """With None, requests are held."""
        self._worker = worker
        self._dispatch()

    def fail(self, reason: str) -> None:
        """No worker will come: turn away those who wait, and all who follow."""
        self.closed = self._broken = self._broken or reason
        self._dispatch()

    @contextlib.contextmanager
    def admit(self) -> Iterator[Lease]:
        if self.closed:
            raise Unavailable(self.closed)
        if self.admitted >= MAX_REQUESTS:
            raise Unavailable(f"{MAX_REQUESTS} requests are running or waiting. Try again soon.")
        self.admitted += 1
        try:
            yield Lease(next(self._orders))
        finally:
            self.admitted -= 1
            self._released.set()

    @contextlib.asynccontextmanager
    async def worker_for(self, lease: Lease) -> AsyncIterator[Worker]:
        lease.turn = asyncio.get_running_loop().create_future()
        bisect.insort(self._waiting, lease, key=lambda one: one.order)
        try:
            self._dispatch()
            await lease.turn
            assert lease.worker is not None
            yield lease.worker
        finally:
            self._release(lease)

    def acquit(self, lease: Lease) -> None:
        """This suspect has got past the point where the last worker died."""
        lease.suspect = False
        if self._on_trial is lease:
            self._on_trial = None
            self._dispatch()

    def is_using(self, worker: Worker) -> bool:
        return worker in self._users

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for something that only a request's end can bring about."""
        while not condition():
            self._released.clear()
            await self._released.wait()

    def _release(self, lease: Lease) -> None:
        if lease.worker:
            self._users[lease.worker] -= 1
            if not self._users[lease.worker]:
                del self._users[lease.worker]
            lease.worker = None
        elif lease in self._waiting:
            self._waiting.remove(lease)
        if self._on_trial is lease:
            self._on_trial = None
        self._released.set()
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting:
            lease, worker = self._waiting[0], self._worker
            assert lease.turn is not None
            if lease.turn.cancelled():
                pass
            elif self._broken:
                lease.turn.set_exception(Unavailable(self._broken))
            elif worker is None or worker.has_ended or self._must_wait(lease, worker):
                return
            else:
                lease.worker = worker
                self._on_trial = lease if lease.suspect else None
                self._users[worker] = self._users.get(worker, 0) + 1
                self.uses += 1
                lease.turn.set_result(None)
            del self._waiting[0]

    def _must_wait(self, lease: Lease, worker: Worker) -> bool:
        return self._on_trial is not None or (lease.suspect and self.is_using(worker))
