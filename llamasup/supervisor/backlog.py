"""Keeping a worker's own queue short.

llama-server gives each queued request a thread, and wakes them all for every token that it makes.
Hundreds of them slow the model and starve us of CPU. It serves its queue in order and sends nothing
to those in it, so a client cannot tell that it waited here instead.
"""

import asyncio

QUEUED_AT_THE_WORKER = 32  # so that a slot that falls free never waits for us


class Backlog:
    """A request that generates is inside this for as long as it is with the replica."""

    def __init__(self) -> None:
        self.waiting = 0
        self._places = asyncio.Semaphore(QUEUED_AT_THE_WORKER)
        self._slots = 0

    def make_room_for(self, slots: int) -> None:
        while self._slots < slots:
            self._slots += 1
            self._places.release()

    async def __aenter__(self) -> None:
        self.waiting += 1
        try:
            await self._places.acquire()
        finally:
            self.waiting -= 1

    async def __aexit__(self, *_: object) -> None:
        self._places.release()
