"""A served model. Recovery and reload are both "start one worker, retire another"."""

import asyncio
import contextlib
import traceback
from collections.abc import Coroutine
from typing import NoReturn

import httpx

from llamasup.checks.plan import Plan
from llamasup.errors import ServerError
from llamasup.events import Level, Listener, Notice
from llamasup.folders import cache_folder
from llamasup.supervisor.diagnosis import WorkerError
from llamasup.supervisor.gate import SHUTTING_DOWN, Gate
from llamasup.supervisor.liveness import watch_for_a_hang
from llamasup.supervisor.prompt_cache import PromptCache
from llamasup.supervisor.prompt_store import PromptStore
from llamasup.supervisor.restarts import MAX_FAILURES, Restarts
from llamasup.supervisor.room import fits_beside
from llamasup.supervisor.worker import Worker
from llamasup.tasks import first_of

SWAP_DRAIN_SECONDS = 600  # how long a reload without room holds requests for the running ones
RETIRING_SECONDS = 3600  # for the requests of a worker that has a successor
LAST_SAVE_SECONDS = 20
ADAPTER_SECONDS = 60


class Model:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan = plan
        self.gate = Gate()
        self.restarts = Restarts()
        self.adapter_scales: bytes | None = None  # what a client last posted to /lora-adapters
        self.worker: Worker | None = None  # the one that gets new requests, or last did
        self.listener = listener
        self._workers: dict[Worker, PromptCache | None] = {}  # all that are not stopped yet
        self._tasks: set[asyncio.Task[None]] = set()
        self._changing = asyncio.Lock()  # held by whoever is replacing `worker`
        self._gave_up: asyncio.Future[ServerError] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        """A first start is not retried: whoever asked for it is still there to be told."""
        self._serve_with(await self._launch(self.plan))

    async def watch(self) -> NoReturn:
        """Wait until we give up on the model, and raise the diagnosis."""
        raise await asyncio.shield(self._gave_up)

    async def reload(self, plan: Plan) -> None:
        """Serve with this plan from now on; or raise, and go on with the old one."""
        async with self._changing:
            if self.gate.closed:
                raise ServerError(f"It cannot be reloaded. {self.gate.closed}")
            # In a task of ours, so that a stop ends it whatever the caller does.
            task = self._own(self._replace(plan))
            try:
                await task
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if caller and caller.cancelling():
                    raise
                raise ServerError(f"It was not reloaded. {SHUTTING_DOWN}") from None

    async def drain(self, seconds: float) -> None:
        """Admit no more requests, and give the running ones this long to finish."""
        self.gate.closed = self.gate.closed or SHUTTING_DOWN
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.gate.until(lambda: not self.gate.admitted), seconds)
        try:
            async with asyncio.timeout(LAST_SAVE_SECONDS):
                await self._save(self.worker)
        except TimeoutError:
            text = f"The prompt cache was not saved within {LAST_SAVE_SECONDS} s"
            self.listener(Notice(text, Level.WARNING))

    async def stop(self) -> None:
        """Requests that are still open get an error."""
        self.gate.fail(SHUTTING_DOWN)
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            await asyncio.gather(*map(self._stop, list(self._workers)))

    async def _replace(self, plan: Plan) -> None:
        old = self.worker
        assert old is not None
        if await asyncio.to_thread(fits_beside, plan, self.plan):
            await self._save(old)
            try:
                self._serve_with(await self._launch(plan))
            except WorkerError as error:
                if not error.diagnosis.lacks_memory:
                    raise
            else:
                self._in_background(self._retire(old))
                return
        await self._swap(old, plan)

    async def _swap(self, old: Worker, plan: Plan) -> None:
        self.listener(Notice("There is no memory for two workers, so requests wait for the swap"))
        self.gate.route_to(None)
        try:
            async with asyncio.timeout(SWAP_DRAIN_SECONDS):
                await self.gate.until(lambda: not self.gate.is_using(old))
            await self._retire(old)
            self._serve_with(await self._launch(plan))
        except TimeoutError:
            raise ServerError(
                f"Requests were still running after {SWAP_DRAIN_SECONDS} s, so nothing was "
                "changed. Reload when the model is less busy."
            ) from None
        finally:
            if self.worker is old:  # if it was stopped, its attendant starts its like
                self.gate.route_to(old)

    async def _launch(self, plan: Plan) -> Worker:
        """A worker that is ready, and knows what the last one was told."""
        store, cache = None, None
        if plan.settings.keep_cache:
            with contextlib.suppress(OSError):
                store = PromptStore(plan)
        worker = Worker(plan, self.listener, store.root if store else None)
        if store and worker.slot_folder:
            cache = PromptCache(worker, store, self.gate, self.listener)
        elif plan.settings.keep_cache:
            text = f"Prompt caches cannot be kept: no folder can be made in {cache_folder()}"
            self.listener(Notice(text, Level.WARNING))
        self._workers[worker] = cache
        try:
            await worker.start()
            if cache:
                await cache.restore()
            if self.adapter_scales and _adapters(plan) == _adapters(self.plan):
                await _set_adapter_scales(worker, self.adapter_scales)
            await worker.raise_if_ended()
        except BaseException:
            await self._stop(worker)
            raise
        return worker

    def _serve_with(self, worker: Worker) -> None:
        if _adapters(worker.plan) != _adapters(self.plan):
            self.adapter_scales = None
        self.plan, self.worker = worker.plan, worker
        self.gate.route_to(worker)
        self._in_background(self._attend(worker))

    async def _attend(self, worker: Worker) -> None:
        """Stay with a worker to its end, and replace it if it was still the one that serves."""
        cache = self._workers[worker]
        chores = [cache.save_when_idle()] if cache else []
        watch = watch_for_a_hang(worker, lambda: self.gate.is_using(worker))
        await first_of(worker.end(), watch, *chores)
        failure = await worker.failure()
        if failure:
            self.listener(Notice(str(failure), Level.WARNING))
        await self._stop(worker)
        async with self._changing:
            if self.worker is worker:
                await self._recover(failure, worker.lifetime)

    async def _recover(self, failure: WorkerError | None, lifetime: float) -> None:
        while True:
            if failure:
                delay = self.restarts.delay_after(lifetime)
                if failure.diagnosis.is_lasting:
                    return self._give_up("no restart can help", str(failure))
                if delay is None:
                    return self._give_up(f"it failed {MAX_FAILURES} times in a row", str(failure))
                self.listener(Notice(f"Starting a new worker{f' in {delay:g} s' if delay else ''}"))
                await asyncio.sleep(delay)
            try:
                return self._serve_with(await self._launch(self.plan))
            except WorkerError as error:
                failure, lifetime = error, 0
                self.listener(Notice(error.summary, Level.WARNING))

    def _give_up(self, why: str, diagnosis: str) -> None:
        self.gate.fail(f"The model is down, as {why}. The server's log has the diagnosis.")
        if not self._gave_up.done():
            self._gave_up.set_result(ServerError(f"Giving up, as {why}. {diagnosis}"))

    async def _retire(self, worker: Worker) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RETIRING_SECONDS):
                await self.gate.until(lambda: not self.gate.is_using(worker))
        if worker is self.worker:  # otherwise its successor's saves are the newer ones
            await self._save(worker)
        await self._stop(worker)

    async def _save(self, worker: Worker | None) -> None:
        if worker and (cache := self._workers.get(worker)):
            await cache.save()

    async def _stop(self, worker: Worker) -> None:
        await worker.stop()
        self._workers.pop(worker, None)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        def check(task: asyncio.Task[None]) -> None:
            # Otherwise requests would wait for a worker that nobody is going to start.
            if not task.cancelled() and (error := task.exception()):
                self._give_up("llamasup itself failed", "".join(traceback.format_exception(error)))

        self._own(work).add_done_callback(check)

    def _own(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _adapters(plan: Plan) -> object:
    return plan.options.lora, plan.options.lora_scaled


async def _set_adapter_scales(worker: Worker, scales: bytes) -> None:
    with contextlib.suppress(httpx.TransportError):  # it died, and its attendant will see that
        await worker.http.post("/lora-adapters", content=scales, timeout=ADAPTER_SECONDS)
