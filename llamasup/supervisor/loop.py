"""The loop that carries out the reconciler's actions, and records what happens to workers."""

import asyncio
import dataclasses
import math
import traceback
from collections.abc import Callable
from typing import assert_never

from llamasup.errors import ServerError
from llamasup.events import (
    Event,
    Level,
    Listener,
    Notice,
    Progress,
    State,
    StateChanged,
    WorkerDied,
    WorkerLine,
    WorkerReady,
)
from llamasup.spec.needs import keeps_prompts
from llamasup.supervisor import actions as do
from llamasup.supervisor.diagnosis import WorkerError
from llamasup.supervisor.queue import SHUTTING_DOWN, Unavailable
from llamasup.supervisor.reconcile import reconcile, settled_until
from llamasup.supervisor.restarts import MAX_FAILURES
from llamasup.supervisor.state import (
    EXITED,
    READY,
    STARTING,
    STOPPING,
    Deployment,
    FleetState,
    Model,
    Reload,
    Replica,
    Worker,
)
from llamasup.supervisor.worker import WorkerRunner
from llamasup.system import machine
from llamasup.system.tasks import Background, first_of

RETRY_SECONDS = 30  # so that a model that cannot load does not keep evicting the others
TICK_SECONDS = 0.1  # While anything is under way, the reconciler's deadlines are polled.
MAX_PASSES = 10_000

MakeRunner = Callable[[Worker, Listener, Callable[[], None]], WorkerRunner]


class Loop:
    def __init__(self, state: FleetState, listener: Listener, make_runner: MakeRunner) -> None:
        self.now = asyncio.get_running_loop().time
        self.is_stopped = False
        self.failure: ServerError | None = None  # why the whole server has to end
        self._state = state
        self._listener = listener
        self._make_runner = make_runner
        self._tasks = Background(self._own_fault)
        self._stop_signals: dict[Worker, asyncio.Event] = {}
        self._reported: dict[Model, State] = {}
        self._next_step: asyncio.Handle | None = None
        self._is_due = self._is_settled = False
        self._stepped = asyncio.Event()

    def wake(self) -> None:
        """Reconcile in the next turn of the event loop."""
        if not self._is_due:
            self._schedule(0)

    def dispatch(self, model: Model) -> None:
        """Hand out leases. In a settled fleet, that is all that a request's start or end needs."""
        if model.queue.waiting and model.deployment and model.deployment.has_loaded:
            model.queue.dispatch(model.deployment)
        if model.queue.waiting or not self._is_settled:
            self.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition of the state. It is looked at after each step."""
        while not condition():
            self._stepped.clear()
            await self._stepped.wait()

    def emit(self, model: Model, event: Event) -> None:
        if isinstance(event, Progress):
            model.progress = event.fraction
        # A worker's lines come ten to a request, and have their model's name already.
        is_named = isinstance(event, WorkerLine)
        self._listener(event if is_named else dataclasses.replace(event, model=model.name))

    def abort_reload(self, error: ServerError) -> None:
        """Forget the reload on trial. Its staged deployments are thereby retired."""
        if reload := self._state.reload:
            for staged in reload.staged.values():
                staged.is_superseded = True
            reload.error, self._state.reload = error, None
            self.wake()

    async def stop(self) -> None:
        """Stop every worker for good. Requests that are still open get an error."""
        self._shut_down(SHUTTING_DOWN)
        await self._tasks.wait()
        self._state.deployments.clear()
        self._report()

    def _schedule(self, delay: float) -> None:
        if self._next_step:
            self._next_step.cancel()
        self._next_step, self._is_due = None, delay == 0
        loop = asyncio.get_running_loop()
        if self._is_due and not self.is_stopped:
            self._next_step = loop.call_soon(self._step)
        elif delay < math.inf and not self.is_stopped:
            self._next_step = loop.call_later(delay, self._step)

    def _step(self) -> None:
        state, now = self._state, self.now()
        try:
            if state.reload:
                state.free_memory = machine.available_memory()
            for _ in range(MAX_PASSES):
                for model in state.models:
                    self.dispatch(model)
                if not (actions := reconcile(state, now)):
                    break
                for action in actions:
                    self._apply(action, now)
            else:
                raise RuntimeError(f"The reconciler does not settle: {list(map(type, actions))}")
            delay = settled_until(state, now) - now
            self._is_settled = delay > 0
            self._schedule(delay if self._is_settled else TICK_SECONDS)
            self._report()
        except Exception as error:
            self._own_fault(error)

    def _apply(self, action: do.Action, now: float) -> None:
        state, reload = self._state, self._state.reload
        match action:
            case do.Load():
                self._load(action)
            case do.Close(deployment, is_a_swap):
                deployment.closed_at = now
                if is_a_swap:
                    self._announce_swap(deployment.model)
            case do.Reopen(deployment):
                deployment.closed_at = None
            case do.Unload(deployment, reason):
                self._unload(deployment, reason)
            case do.Fail(deployment, error):
                self._fail(deployment, error, now)
            case do.Forget(Model() as model):
                state.models.remove(model)
                self._report_state(model, State.UNLOADED)
                self._reported.pop(model, None)
            case do.Forget(deployment):
                assert isinstance(deployment, Deployment)
                state.deployments.remove(deployment)
            case do.Start(replica):
                self._start(replica, now)
            case do.Move(worker, worker_state):
                worker.move(worker_state, now)
                if worker_state is STOPPING:
                    self._stop_signals[worker].set()
            case do.Kill(worker, cause):
                worker.runner.give_up(cause)
            case do.SetScales(worker, scales):
                worker.is_updating = True
                self._tasks.start(self._set_scales(worker, scales))
            case do.Reject(model, reason):
                model.queue.reject_waiting(reason, model.failure)
            case do.Refuse(model, reason):
                model.last_error, model.kept_since = reason, None
                self.emit(model, Notice(reason, Level.WARNING))
                model.queue.reject_waiting(f"The model {model.name} cannot be loaded. {reason}")
            case do.Revoke(model, ticket, reason):
                model.queue.remove(ticket, Unavailable(reason))
                if ticket.on_revoked:
                    ticket.on_revoked()
            case do.Swap(model):
                assert reload is not None
                del reload.staged[model]
                reload.must_swap.add(model)
                reload.since = now
            case do.Prove(model):
                assert reload is not None
                reload.unproven.remove(model)
                reload.since = now
            case do.Commit():
                assert reload is not None
                self._commit(reload, now)
            case do.Abort(model, error):
                text = f"The model {model.name} was not loaded, so nothing was changed. {error}"
                self.abort_reload(ServerError(text))
            case _:
                assert_never(action)

    def _load(self, load: do.Load) -> None:
        model, deployment = load.model, Deployment(load.model, load.spec)
        for index, (spec, needs) in enumerate(zip(load.spec.replicas, load.needs, strict=True)):
            cache_ram = load.cache_ram if keeps_prompts(spec) else 0
            deployment.replicas.append(Replica(deployment, index, spec, needs, cache_ram))
        self._state.deployments.append(deployment)
        model.progress = 0
        if load.staged and self._state.reload:
            self._state.reload.staged[model] = deployment
        else:
            model.deployment, model.failure = deployment, None

    def _unload(self, deployment: Deployment, reason: str) -> None:
        model, reload = deployment.model, self._state.reload
        if reload and self._state.is_staged(deployment):
            del reload.staged[model]
        else:
            model.deployment = None
            if reload and reload.unproven[:1] == [model] and deployment.closed_at is None:
                self._announce_swap(model)
        self.emit(model, Notice(f"Unloading, {reason}"))

    def _announce_swap(self, model: Model) -> None:
        text = "There is no memory for two workers, so requests wait for the swap"
        self.emit(model, Notice(text))

    def _fail(self, deployment: Deployment, error: ServerError, now: float) -> None:
        model = deployment.model
        model.deployment, deployment.is_superseded = None, True
        model.failure, model.last_error, model.retry_at = error, str(error), now + RETRY_SECONDS
        if model.spec.policy.essential:
            model.retry_at, self.failure = math.inf, error  # Whoever ends the server reports it.
        else:
            self.emit(model, Notice(str(error), Level.ERROR))

    def _commit(self, reload: Reload, now: float) -> None:
        state = self._state
        state.spec, state.reload = reload.spec, None
        for model in state.models:
            model.is_removed = model not in reload.specs
            if model.is_removed:
                model.kept_since = None
                continue
            model.spec = spec = reload.specs[model]
            if model in reload.changed or model in reload.staged:
                if model.deployment:
                    model.deployment.is_superseded = True
                model.deployment, model.measured = reload.staged.get(model), None
            for replica in model.deployment.replicas if model.deployment else ():
                if replica.is_down:
                    replica.is_down = False
                    replica.restarts.clear()
            options = spec.replicas[0].options
            if (options.lora, options.lora_scaled) not in model.adapter_scales:
                model.adapter_scales.clear()
            model.kept_since = now if spec.policy.pinned else None
            model.failure, model.retry_at = None, -math.inf
            if spec.fault:
                model.last_error = str(spec.fault)
                self.emit(model, Notice(f"It cannot be loaded again. {spec.fault}", Level.WARNING))
                if not model.deployment:
                    model.failure, model.retry_at = ServerError(spec.fault), now + RETRY_SECONDS

    def _start(self, replica: Replica, now: float) -> None:
        model = replica.deployment.model
        replica.worker = worker = Worker(replica, now)
        worker.runner = self._make_runner(worker, lambda event: self.emit(model, event), self.wake)
        self._stop_signals[worker] = asyncio.Event()
        self._tasks.start(self._supervise(worker))

    async def _supervise(self, worker: Worker) -> None:
        """Follow one worker from its start until it has been reaped."""
        runner, replica = worker.runner, worker.replica
        lifetime: float | None = None  # None if it never served

        async def live() -> None:
            nonlocal lifetime
            await runner.start()
            if worker.state is STARTING:
                self._on_ready(worker)
                ready_at = self.now()
                try:
                    await runner.watch()
                finally:
                    lifetime = self.now() - ready_at

        error: ServerError | None = None
        try:
            await first_of(live(), self._stop_signals[worker].wait())
        except ServerError as failure:
            error = failure
        except Exception as fault:
            error = _unexpected(fault)
        try:
            if worker.state is not STOPPING:
                worker.move(STOPPING, self.now())
                self.wake()
                error = error or await runner.diagnose()
            else:
                error = None  # We asked for its end.
                if not (self.is_stopped or replica.deployment.is_superseded or worker.is_stale):
                    await runner.save_prompts()
        finally:
            await runner.stop(gently=self.is_stopped)
        if error and not self._state.is_retired(replica.deployment):
            self._on_failure(worker, error, lifetime)
        elif error and lifetime is not None:
            self._report_death(worker, error)
        worker.move(EXITED, self.now())
        replica.worker = None
        del self._stop_signals[worker]
        self.wake()

    def _on_ready(self, worker: Worker) -> None:
        runner, replica, now = worker.runner, worker.replica, self.now()
        deployment, model = replica.deployment, replica.deployment.model
        seconds = now - worker.since
        worker.move(READY, now)
        replica.needs, deployment.weights = runner.needs or replica.needs, runner.weights
        if not deployment.has_loaded and all(
            one.worker and one.worker.is_serving for one in deployment.replicas
        ):
            deployment.has_loaded, model.last_used = True, now
            if deployment.closed_at is not None:
                deployment.closed_at = now  # All requests that waited for the load are answered.
        text = f"Loaded in {seconds:.2f} s, on {runner.device}"
        self.emit(model, WorkerReady(text, pid=runner.pid, device=runner.device, seconds=seconds))
        self.wake()

    def _on_failure(self, worker: Worker, error: ServerError, lifetime: float | None) -> None:
        """Set the time of the replica's next start, or give up on it."""
        replica = worker.replica
        deployment, model = replica.deployment, replica.deployment.model
        diagnosis = error.diagnosis if isinstance(error, WorkerError) else None
        if lifetime is not None:
            self._report_death(worker, error)
        if diagnosis and diagnosis.is_external:
            replica.restarts.clear()
        delay, replica.error = replica.restarts.delay_after(lifetime or 0), error
        was_serving = deployment.has_loaded or lifetime is not None
        if not (was_serving or (diagnosis and diagnosis.is_transient)):
            replica.is_down = True  # A first load would only fail again in the same way.
        elif delay is None or diagnosis is None or diagnosis.is_lasting:
            in_a_row = f"it failed {MAX_FAILURES} times in a row"
            why = in_a_row if delay is None else "no restart can help"
            replica.is_down, replica.error = True, ServerError(f"Giving up, as {why}. {error}")
            if deployment.has_loaded and not all(one.is_down for one in deployment.replicas):
                text = f"Replica {replica.index} is down until the next reload. {replica.error}"
                self.emit(model, Notice(text, Level.ERROR))
        else:
            replica.start_at = self.now() + delay
            if lifetime is None:
                self.emit(model, Notice(str(error).partition("\n")[0], Level.WARNING))
            self.emit(model, Notice(f"Starting a new worker{f' in {delay:g} s' if delay else ''}"))

    def _report_death(self, worker: Worker, error: ServerError) -> None:
        if isinstance(error, WorkerError):
            model, cause = worker.replica.deployment.model, error.diagnosis.kind
            model.restarts, model.last_error = model.restarts + 1, str(error)
            self.emit(
                model, WorkerDied(str(error), Level.WARNING, pid=worker.runner.pid, cause=cause)
            )

    async def _set_scales(self, worker: Worker, scales: bytes) -> None:
        await worker.runner.set_adapter_scales(scales)
        worker.adapter_scales, worker.is_updating = scales, False
        self.wake()

    def _report(self) -> None:
        for model in self._state.models:
            if (deployment := model.deployment) and deployment.has_loaded:
                self._record_load(model, deployment)
            self._report_state(model, self._state.state_of(model, self.now()))
        self._stepped.set()

    def _record_load(self, model: Model, deployment: Deployment) -> None:
        model.measured = [replica.needs for replica in deployment.replicas]
        model.listing = (
            next((one.runner.listing for one in deployment.workers), {}) or model.listing
        )
        if model.weights is deployment.weights:
            return
        known = {**deployment.spec.replicas[0].weights, **model.weights}
        model.weights = deployment.weights
        for path, version in deployment.weights.items():
            if known.get(path, version) != version:
                text = f"{path} has changed, and the model now serves the new file"
                self.emit(model, Notice(text, Level.WARNING))

    def _report_state(self, model: Model, state: State) -> None:
        if state is not (previous := self._reported.get(model, State.UNLOADED)):
            self._reported[model] = state
            text = f"The state is now {state}"
            self.emit(model, StateChanged(text, Level.DEBUG, state=state, previous=previous))

    def _shut_down(self, reason: str) -> None:
        """This does without the reconciler, which may be what has failed."""
        self.is_stopped = True
        self._schedule(math.inf)
        self.abort_reload(ServerError(f"It was not reloaded. {reason}"))
        for model in self._state.models:
            model.deployment = model.kept_since = None
            model.queue.reject_waiting(reason)
        for worker in self._state.workers():
            if worker.state is not STOPPING:
                self._apply(do.Move(worker, STOPPING), self.now())
        self._stepped.set()

    def _own_fault(self, fault: BaseException) -> None:
        """End the server, or requests would wait for a step that nobody is going to take."""
        self.failure = self.failure or _unexpected(fault)
        self._shut_down("llamasup itself failed. The server's log has the diagnosis.")


def _unexpected(fault: BaseException) -> ServerError:
    trace = "".join(traceback.format_exception(fault))
    return ServerError(f"llamasup met an unexpected error: {fault!r}.\n{trace}")
