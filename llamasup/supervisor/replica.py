"""One plan, kept running: a worker, and its successors when it dies."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Callable

from llamasup.errors import ServerError
from llamasup.events import Level, Listener, Notice, WorkerDied, WorkerReady
from llamasup.options.settings import HOST
from llamasup.spec.needs import Memory, keeps_prompts, reported_needs
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor import remote
from llamasup.supervisor.backlog import Backlog
from llamasup.supervisor.diagnosis import WorkerError
from llamasup.supervisor.gate import SHUTTING_DOWN, Gate
from llamasup.supervisor.liveness import watch_for_a_hang
from llamasup.supervisor.prompt_cache import PromptCache
from llamasup.supervisor.prompt_store import PromptStore
from llamasup.supervisor.restarts import MAX_FAILURES, Restarts
from llamasup.supervisor.worker import Worker
from llamasup.system.folders import cache_folder
from llamasup.system.tasks import Background, first_of

SAVE_SECONDS = 20
ADAPTER_SECONDS = 60
HOLD_SECONDS = 10  # how long requests wait for an RPC worker
PEER_POLL_SECONDS = 0.5


class Replica:
    """Start it once, and stop it whatever came of that."""

    def __init__(
        self,
        spec: WorkerSpec,
        needs: Memory,
        cache_ram: int,
        listener: Listener,
        on_change: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.needs = needs  # an estimate, until a worker has reported
        self.backlog = Backlog()
        self.gate = Gate()
        self.restarts = Restarts()
        self.users = 0  # the requests that were sent here, running or waiting
        self.adapter_scales: bytes | None = None  # what a client last posted to /lora-adapters
        self.worker: Worker | None = None  # the latest
        self.failure: ServerError | None = None  # why we gave up on it
        self.listener = listener
        self.cache_ram = cache_ram if keeps_prompts(spec) else 0
        self._on_change = on_change
        self._prompts: PromptCache | None = None
        self._tasks = Background(self._own_fault)

    @property
    def holds(self) -> Memory:
        return self.needs + Memory({HOST: self.cache_ram})

    async def start(self) -> None:
        """Have a worker that is ready, and knows what the last one was told; or raise."""
        # Before one that does not answer, llama-server would wait forever, and say nothing.
        if found := await remote.trouble(self.spec.options.rpc or ()):
            raise WorkerError("was not started", found, self.spec.argv, ())
        store, self._prompts = None, None
        if self.spec.settings.keep_cache:
            with contextlib.suppress(OSError):
                store = PromptStore(self.spec)
        worker = Worker(self.spec, self.listener, self.cache_ram, store.root if store else None)
        self.worker = worker
        if store and worker.slot_folder:
            self._prompts = PromptCache(worker, store, self.gate, self.listener)
        elif self.spec.settings.keep_cache:
            text = f"Prompt caches cannot be kept: no folder can be made in {cache_folder()}"
            self.listener(Notice(text, Level.WARNING))
        try:
            await worker.start()
            if self._prompts:
                await self._prompts.restore()
            await self.set_adapter_scales()
            await worker.raise_if_ended()
        except BaseException:
            await worker.stop()
            raise
        if worker.loaded and worker.loaded.memory:
            self.needs = reported_needs(self.spec, worker.loaded.memory)
        self.backlog.make_room_for(worker.slots)
        self.gate.route_to(worker)
        self._tasks.start(self._attend(worker))
        seconds = worker.lifetime
        text = f"Loaded in {seconds:.2f} s, on {worker.device}"
        self.listener(WorkerReady(text, pid=worker.pid, device=worker.device, seconds=seconds))
        self._on_change()

    async def set_adapter_scales(self) -> None:
        if self.adapter_scales and self.worker:
            with contextlib.suppress(OSError):  # it died, and the next one gets them
                await self.worker.link.ask("/lora-adapters", ADAPTER_SECONDS, self.adapter_scales)

    async def save_prompts(self) -> None:
        try:
            async with asyncio.timeout(SAVE_SECONDS):
                if self._prompts:
                    await self._prompts.save()
        except TimeoutError:
            text = f"The prompt cache was not saved within {SAVE_SECONDS} s"
            self.listener(Notice(text, Level.WARNING))

    async def stop(self) -> None:
        """Requests that are still open get an error."""
        self.gate.fail(SHUTTING_DOWN)
        try:
            await self._tasks.cancel()
        finally:
            if self.worker:
                await self.worker.stop()

    async def _attend(self, worker: Worker) -> None:
        """Stay with a worker to its end, and replace it."""
        chores = [self._prompts.save_when_idle()] if self._prompts else []
        watch = watch_for_a_hang(worker, lambda: self.gate.is_using(worker))
        await first_of(worker.end(), watch, *chores)
        if failure := await worker.failure():
            cause = failure.diagnosis.kind
            self.listener(WorkerDied(str(failure), Level.WARNING, pid=worker.pid, cause=cause))
            self._on_change()
            await worker.stop()
            await self._recover(failure, worker.lifetime)

    async def _recover(self, failure: WorkerError, lifetime: float) -> None:
        while True:
            if failure.diagnosis.awaits_a_peer:
                await self._await_peers()
                self.restarts.clear()
            delay = self.restarts.delay_after(lifetime)
            if failure.diagnosis.is_lasting:
                return self._give_up("no restart can help", str(failure))
            if delay is None:
                return self._give_up(f"it failed {MAX_FAILURES} times in a row", str(failure))
            self.listener(Notice(f"Starting a new worker{f' in {delay:g} s' if delay else ''}"))
            await asyncio.sleep(delay)
            try:
                return await self.start()
            except WorkerError as error:
                failure, lifetime = error, 0
                self.listener(Notice(error.summary, Level.WARNING))

    async def _await_peers(self) -> None:
        self.listener(Notice("Waiting for the RPC workers to come back"))
        since = time.monotonic()
        while found := await remote.trouble(self.spec.options.rpc or ()):
            if time.monotonic() - since >= HOLD_SECONDS:
                self.gate.turn_away(f"The model is down, as {found.cause}. It returns with it.")
            await asyncio.sleep(PEER_POLL_SECONDS)
        self.gate.turn_away(None)

    def _give_up(self, why: str, diagnosis: str) -> None:
        self.gate.fail(f"The model is down, as {why}. The server's log has the diagnosis.")
        self.failure = self.failure or ServerError(f"Giving up, as {why}. {diagnosis}")
        self._on_change()

    def _own_fault(self, error: BaseException) -> None:
        # Otherwise requests would wait for a worker that nobody is going to start.
        self._give_up("llamasup itself failed", "".join(traceback.format_exception(error)))
