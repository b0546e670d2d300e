"""A served model: it owns its worker, and lends it to requests."""

import asyncio
import contextlib
from collections.abc import Iterator
from enum import Enum, auto

from llamasup.errors import LlamasupError
from llamasup.supervisor.worker import Worker

MAX_REQUESTS = 1000  # llama-server has a thread for each, and starves soon after this many
SHUTTING_DOWN = "The server is shutting down."


class State(Enum):
    LOADING = auto()
    READY = auto()
    CLOSED = auto()  # draining, stopping or failed


class Unavailable(LlamasupError):
    """The model cannot take this request. The message is for the client."""


class Model:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.state = State.LOADING
        self.running = 0
        self._loaded = False
        self._settled = asyncio.Event()  # no longer loading
        self._idle = asyncio.Event()
        self._idle.set()

    async def start(self) -> None:
        await self.worker.start()
        self._loaded = True
        self._settle(State.READY)

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """Held from a request's admission to its last byte. A drain waits for every lease."""
        if self.state is State.CLOSED:
            raise Unavailable(SHUTTING_DOWN)
        if self.running >= MAX_REQUESTS:
            raise Unavailable(f"{MAX_REQUESTS} requests are running or waiting. Try again soon.")
        self.running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.running -= 1
            if not self.running:
                self._idle.set()

    async def ready_worker(self) -> Worker:
        """The only place where a request waits for us."""
        await self._settled.wait()
        if not self._loaded:
            raise Unavailable("The model was not loaded, and the server is shutting down.")
        return self.worker

    async def drain(self, seconds: float) -> None:
        """Admit no more requests, and give the running ones this long to finish."""
        self._settle(State.CLOSED)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    async def stop(self) -> None:
        """Requests that are still running get an error."""
        self._settle(State.CLOSED)
        await self.worker.stop()

    def _settle(self, state: State) -> None:
        self.state = state
        self._settled.set()
