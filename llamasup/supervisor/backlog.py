"""Keeping a worker's own queue short.

llama-server gives each queued request a thread, and wakes them all for every token that it makes.
Hundreds of them slow the model and starve us of CPU. It serves its queue in order and sends nothing
to those in it, so a client cannot tell that it waited here instead.
"""

import asyncio

from llamasup.supervisor.gate import Lease

QUEUED_AT_THE_WORKER = 32  # so that a slot that falls free never waits for us


class Backlog:
    """Has a place for each generating request that the worker has not begun to answer."""

    def __init__(self) -> None:
        self.waiting = 0
        self._free = asyncio.Semaphore(QUEUED_AT_THE_WORKER)
        self._holders: set[Lease] = set()
        self._slots = 0

    def make_room_for(self, slots: int) -> None:
        while self._slots < slots:
            self._slots += 1
            self._free.release()

    async def enter(self, lease: Lease) -> None:
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self._holders.add(lease)

    def leave(self, lease: Lease) -> None:
        """If it has a place."""
        if lease in self._holders:
            self._holders.remove(lease)
            self._free.release()
