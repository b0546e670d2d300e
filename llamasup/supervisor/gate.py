"""The queue before a replica's worker, where requests wait while it is replaced.

Requests go in the order of their arrival. One that was running when a worker died is a suspect,
and nobody else is let in during its trial on the next worker. No two suspects ever share one, so a
second death is the second only for the request that caused it.
"""

import asyncio
import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from llamasup.errors import LlamasupError
from llamasup.supervisor.worker import Worker

SHUTTING_DOWN = "The server is shutting down."


class Unavailable(LlamasupError):
    """The model cannot take this request. The message is for the client."""


@dataclass(eq=False)
class Lease:
    """A request's claim on a worker, from its arrival to its last byte."""

    order: int = field(default_factory=itertools.count().__next__)
    suspect: bool = False
    uses_a_slot: bool = False
    worker: Worker | None = None
    turn: asyncio.Future[None] | None = None


class Gate:
    def __init__(self) -> None:
        self.uses = 0  # how often a worker has been lent to a request that may change a slot
        self._worker: Worker | None = None
        self._broken: str | None = None
        self._absence: str | None = None
        self._waiting: list[Lease] = []
        self._users: dict[Worker, int] = {}
        self._suspect: Lease | None = None  # the one that has a worker
        self._on_trial = False
        self._released = asyncio.Event()

    @property
    def is_serving(self) -> bool:
        return not self._broken and self._worker is not None and not self._worker.has_ended

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def route_to(self, worker: Worker) -> None:
        self._worker = worker
        self._dispatch()

    def turn_away(self, reason: str | None) -> None:
        """For as long as a worker is too far off to wait for. None ends that."""
        self._absence = reason
        self._dispatch()

    def fail(self, reason: str) -> None:
        """No worker will come: turn away those who wait, and all who follow."""
        self._broken = self._broken or reason
        self._dispatch()

    async def borrow(self, lease: Lease) -> Worker:
        """Whatever comes of this, `release` must follow."""
        is_held_up = self._waiting or self._absence or self._must_wait(lease)
        if self._worker and self.is_serving and not is_held_up:
            return self._lend(self._worker, lease)
        lease.turn = asyncio.get_running_loop().create_future()
        bisect.insort(self._waiting, lease, key=lambda one: one.order)
        self._dispatch()
        await lease.turn
        assert lease.worker is not None
        return lease.worker

    def release(self, lease: Lease) -> None:
        if lease.worker:
            self._users[lease.worker] -= 1
            if not self._users[lease.worker]:
                del self._users[lease.worker]
            lease.worker = None
        elif lease in self._waiting:
            self._waiting.remove(lease)
        if self._suspect is lease:
            self._suspect, self._on_trial = None, False
        self._released.set()
        self._dispatch()

    def end_trial(self, lease: Lease) -> None:
        """This suspect is past the point where the last worker died, so others may join it."""
        if self._suspect is lease and self._on_trial:
            self._on_trial = False
            self._dispatch()

    def is_using(self, worker: Worker) -> bool:
        return worker in self._users

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for something that only a request's end can bring about."""
        while not condition():
            self._released.clear()
            await self._released.wait()

    def _dispatch(self) -> None:
        while self._waiting:
            lease, worker = self._waiting[0], self._worker
            assert lease.turn is not None
            if lease.turn.cancelled():
                pass
            elif reason := self._broken or self._absence:
                lease.turn.set_exception(Unavailable(reason))
            elif worker is None or worker.has_ended or self._must_wait(lease):
                return
            else:
                self._lend(worker, lease)
                lease.turn.set_result(None)
            del self._waiting[0]

    def _lend(self, worker: Worker, lease: Lease) -> Worker:
        lease.worker = worker
        if lease.suspect:
            self._suspect, self._on_trial = lease, True
        self._users[worker] = self._users.get(worker, 0) + 1
        self.uses += lease.uses_a_slot
        return worker

    def _must_wait(self, lease: Lease) -> bool:
        return self._on_trial or (lease.suspect and self._suspect is not None)
