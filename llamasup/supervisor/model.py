"""A named model: its crew while it is loaded, and the requests that wait for it meanwhile.

The fleet says when it may load and when it has to give way. All else follows in `_settle`, which
runs after every change and is the only place that lets waiting requests in.
"""

import asyncio
import contextlib
import dataclasses
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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
)
from llamasup.spec.budget import MODELS, total
from llamasup.spec.fleet import ModelSpec
from llamasup.spec.needs import Memory
from llamasup.supervisor.affinity import NO_HINT, Hint
from llamasup.supervisor.crew import Crew
from llamasup.supervisor.gate import SHUTTING_DOWN, Unavailable
from llamasup.supervisor.line import Line
from llamasup.supervisor.replica import Replica
from llamasup.supervisor.worker import Worker
from llamasup.system.tasks import Background

DRAIN_SECONDS = 600  # how long requests are held for the running ones to finish
RETIRING_SECONDS = 3600  # for the requests of a crew that has a successor
RETRY_SECONDS = 30  # so that a model that cannot load does not keep evicting the others


@dataclass
class _Trial:
    """A plan that takes the present one's place if it loads."""

    spec: ModelSpec
    since: float = field(default_factory=time.monotonic)
    outcome: asyncio.Future[ServerError | None] = field(default_factory=asyncio.Future)


class Model:
    def __init__(
        self,
        spec: ModelSpec,
        listener: Listener,
        on_change: Callable[["Model"], None],
        *,
        retries: bool,
    ) -> None:
        self.spec = spec
        self.state = State.UNLOADED
        self.crew: Crew | None = None  # the one that gets new requests, or last did
        self.line = Line()
        self.running = 0  # requests that have a replica
        self.last_used = 0.0
        self.progress = 0.0  # of the latest load
        self.restarts = 0
        self.last_error: str | None = None
        self.failure: ServerError | None = None  # until it is tried again
        self._listener = listener
        self._on_change = on_change
        self._retries = retries
        self._phase = State.UNLOADED  # or LOADING, READY, UNLOADING
        self._alive: list[Crew] = []  # all that hold memory, retiring and starting ones too
        self._needs: Sequence[Memory] = spec.estimates
        self._unloaders: set[asyncio.Future[None]] = set()
        self._trial: _Trial | None = None
        self._kept_since = time.monotonic() if spec.policy.pinned else None
        self._gives_way = self._replacing = self._stopped = False
        self._timer: asyncio.TimerHandle | None = None  # for idle-unload, or the next try
        self._settled = asyncio.Event()
        self._tasks = Background(self._own_fault)

    @property
    def replicas(self) -> list[Replica]:
        """Of the crew that serves or, during a load, that is going to."""
        crew = self.crew if self.crew in self._alive else next(iter(self._alive), None)
        return crew.replicas if crew else []

    @property
    def workers(self) -> list[Worker]:
        return [one.worker for crew in self._alive for one in crew.replicas if one.worker]

    @property
    def wanted_since(self) -> float | None:
        """Since when something has waited for it to be loaded."""
        if self._phase is not State.UNLOADED or self._stopped:
            return None
        if self._trial:
            return self._trial.since
        return None if self.failure else self._kept_since or self.line.since

    @property
    def next_plan(self) -> ModelSpec:
        return self._trial.spec if self._trial else self.spec

    @property
    def needs(self) -> Memory:
        """For its next load."""
        return self._trial.spec.needs if self._trial else total([*self._needs, Memory({MODELS: 1})])

    @property
    def holds(self) -> Memory:
        return total([*(crew.holds for crew in self._alive), Memory({MODELS: bool(self._alive)})])

    @property
    def is_loaded(self) -> bool:
        return self._phase is State.READY

    @property
    def is_busy(self) -> bool:
        return bool(self.running) or self._replacing or self._phase is State.LOADING

    async def enter(self, hint: Hint) -> Replica:
        """Wait until the model is loaded. It then stays so until `leave`."""
        if self._is_open:
            return self._assign(hint)
        if self._stopped or self.failure:
            raise Unavailable(SHUTTING_DOWN if self._stopped else self._why_down())
        waiter = self.line.join(hint)
        self._settle()
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if replica := self.line.drop(waiter):
                self.leave(replica)
            self._settle()
            raise

    def leave(self, replica: Replica, *, only_looked: bool = False) -> None:
        replica.users -= 1
        self.running -= 1
        if not only_looked:
            self.last_used = time.monotonic()
        if not replica.users:
            self._settle()

    def set_adapter_scales(self, source: Replica, scales: bytes) -> None:
        source.adapter_scales = scales
        if self.crew and source in self.crew.replicas:
            self._tasks.start(self.crew.share_adapter_scales(source))

    async def load(self) -> None:
        """Have it loaded now, however the last try ended; or raise the diagnosis."""
        self.failure = None
        if self.spec.policy.pinned:
            self._kept_since = self._kept_since or time.monotonic()
        try:
            self.leave(await self.enter(NO_HINT))
        except Unavailable as error:
            raise self.failure or ServerError(str(error)) from None

    async def unload(self) -> None:
        """Once its running requests are done. New ones wait, and load it again."""
        kept, self._kept_since = self._kept_since, None
        try:
            await self._drain_and_unload()
        except BaseException:
            self._kept_since = kept
            raise

    def adopt(self, spec: ModelSpec) -> None:
        """Take a plan that needs no worker replaced: there is none, or it would be the same."""
        if not spec.runs_the_same_as(self.spec):
            self._needs = spec.estimates
        self.failure = None
        self._take(spec)
        self._settle()

    async def replace(self, spec: ModelSpec, cache_ram: int) -> None:
        """Start a new crew beside the old one, which then finishes its requests and stops."""
        assert self.crew is not None
        old, new = self.crew, self._new_crew(spec, spec.estimates, cache_ram)
        self._replacing = True
        try:
            await old.save_prompts()
            await new.start()
        except BaseException:
            await self._stop(new)
            raise
        else:
            self._take(spec)
            self._serve_with(new)
            self._tasks.start(self._retire(old))
        finally:
            self._replacing = False
            self._settle()

    async def swap(self, spec: ModelSpec) -> None:
        """Unload, and load this plan instead. If that fails, the old one stands."""
        self._trial = trial = _Trial(spec)
        try:
            await self._drain_and_unload()
            if error := await trial.outcome:
                raise error
        finally:
            self._end_trial(None)
            self._settle()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._settled.clear()
            await self._settled.wait()

    async def stop(self) -> None:
        """For good. Requests that are still open get an error."""
        self._stopped = True
        self.line.refuse(SHUTTING_DOWN)
        try:
            await self._tasks.cancel()
        finally:
            await self._stop(*self._alive)
        self._phase = State.UNLOADED
        self._settle()

    def begin_load(self, cache_ram: int) -> None:
        needs = self._trial.spec.estimates if self._trial else self._needs
        crew = self._new_crew(self.next_plan, needs, cache_ram)
        self._phase, self.progress = State.LOADING, 0
        self._tasks.start(self._load(crew, self._trial))
        self._settle()

    def begin_unload(self, why: str) -> None:
        if not self.is_busy:
            self._start_unloading(why)
            self._settle()

    def give_way(self, must: bool) -> None:
        """While it must, new requests wait, so that the model falls idle."""
        if self._gives_way != (must and self.is_loaded):
            self._gives_way = not self._gives_way
            self._settle()

    def turn_away(self, reason: str) -> None:
        """There is no room for it, and waiting will not help."""
        if self._trial:
            self._end_trial(ServerError(reason))
        else:
            self.last_error, self._kept_since = reason, None
            self.report(Notice(reason, Level.WARNING))
            self.line.refuse(f"The model {self.spec.name} cannot be loaded. {reason}")
        self._settle()

    def report(self, event: Event) -> None:
        if isinstance(event, WorkerLine):  # ten for each request, so each is named in place
            vars(event)["model"] = self.spec.name
            self._listener(event)
            return
        if isinstance(event, Progress):
            self.progress = event.fraction
        elif isinstance(event, WorkerDied):
            self.restarts, self.last_error = self.restarts + 1, event.text
        self._listener(dataclasses.replace(event, model=self.spec.name))

    @property
    def _is_open(self) -> bool:
        return self.is_loaded and not (self._gives_way or self._unloaders or self._stopped)

    def _settle(self) -> None:
        if self.crew and self.is_loaded and not (self._replacing or self._stopped):
            if self.crew.failure:
                self._fail(self.crew.failure)
                self._start_unloading("as it has failed")
            elif self._unloaders and not self.running:
                self._start_unloading("for a reload" if self._trial else "as was asked")
        if self.line and self._is_open:
            self.line.admit(self._assign)
        while self._unloaders and self._phase is State.UNLOADED:
            if not (unloaded := self._unloaders.pop()).done():
                unloaded.set_result(None)
        self._set_timer()
        if (state := self._current_state()) is not self.state:
            previous, self.state = self.state, state
            text = f"The state is now {state}"
            self.report(StateChanged(text, Level.DEBUG, state=state, previous=previous))
        self._settled.set()
        self._on_change(self)

    def _current_state(self) -> State:
        if self._phase is State.UNLOADED and self.wanted_since is not None:
            return State.WAITING
        if self._phase is State.UNLOADED and self.failure:
            return State.FAILED
        if not (self.crew and self.is_loaded):
            return self._phase
        if not self._is_open:
            return State.DRAINING
        return State.READY if self.crew.is_serving else State.RESTARTING

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, policy = None, self.spec.policy
        if self.failure and self._retries:
            self._after_last_use(RETRY_SECONDS, lambda: self.adopt(self.spec))
        elif policy.idle_unload and self.is_loaded and not (policy.pinned or self.is_busy):
            why = f"after {policy.idle_unload:g} s without a request"
            self._after_last_use(policy.idle_unload, lambda: self.begin_unload(why))

    def _after_last_use(self, seconds: float, act: Callable[[], object]) -> None:
        if not self._stopped:
            delay = self.last_used + seconds - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, act)

    def _assign(self, hint: Hint) -> Replica:
        assert self.crew is not None
        replica = self.crew.affinity.choose(hint)
        replica.users += 1
        self.running += 1
        return replica

    def _new_crew(self, spec: ModelSpec, needs: Sequence[Memory], cache_ram: int) -> Crew:
        crew = Crew(spec.replicas, needs, cache_ram, self.report, self._settle)
        if self.crew:
            crew.inherit_adapter_scales(self.crew)
        self._alive.append(crew)
        return crew

    async def _load(self, crew: Crew, trial: _Trial | None) -> None:
        failure = None
        try:
            await crew.start()
        except ServerError as error:
            failure = error
        if failure or (trial and trial is not self._trial):  # or whoever asked for it has left
            await self._stop(crew)
            self._phase = State.UNLOADED
        else:
            self._take(trial.spec if trial else self.spec)
            self._serve_with(crew)
        if trial and trial is self._trial:
            self._end_trial(failure)
        elif failure and not trial:
            self._fail(failure)
        self._settle()

    def _serve_with(self, crew: Crew) -> None:
        self.crew, self._needs = crew, [replica.needs for replica in crew.replicas]
        self._phase, self._gives_way, self.failure = State.READY, False, None
        self.last_used = time.monotonic()

    def _take(self, spec: ModelSpec) -> None:
        if spec.policy.pinned != self.spec.policy.pinned:
            self._kept_since = time.monotonic() if spec.policy.pinned else None
        self.spec = spec

    def _end_trial(self, error: ServerError | None) -> None:
        trial, self._trial = self._trial, None
        if trial and not trial.outcome.done():
            trial.outcome.set_result(error)

    async def _drain_and_unload(self) -> None:
        unloaded: asyncio.Future[None] = asyncio.Future()
        self._unloaders.add(unloaded)
        self._settle()
        try:
            await asyncio.wait_for(unloaded, DRAIN_SECONDS)
        except TimeoutError:
            raise ServerError(
                f"Requests were still running after {DRAIN_SECONDS} s, so nothing was changed. "
                "Try again when the model is less busy."
            ) from None
        finally:
            self._unloaders.discard(unloaded)
            self._settle()

    def _start_unloading(self, why: str) -> None:
        self.report(Notice(f"Unloading, {why}"))
        self._phase = State.UNLOADING
        self._tasks.start(self._unload())

    async def _unload(self) -> None:
        assert self.crew is not None
        await self.crew.save_prompts()
        self.crew.dismiss()
        await self._stop(self.crew)
        await self.until(lambda: not self._alive)
        self._phase = State.UNLOADED
        self._settle()

    async def _retire(self, crew: Crew) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: crew.is_idle), RETIRING_SECONDS)
        await self._stop(crew)
        self._settle()

    async def _stop(self, *crews: Crew) -> None:
        await asyncio.gather(*(crew.stop() for crew in crews))
        self._alive = [crew for crew in self._alive if crew not in crews]

    def _fail(self, error: ServerError) -> None:
        self.failure, self.last_error, self.last_used = error, str(error), time.monotonic()
        self.line.refuse(self._why_down())
        if self._retries:  # otherwise the error ends the server, and is told then
            self.report(Notice(str(error), Level.ERROR))

    def _why_down(self) -> str:
        summary = str(self.failure).partition("\n")[0]
        retry = f" It can be tried again after {RETRY_SECONDS} s." if self._retries else ""
        return f"The model is down. {summary} The server's log has the diagnosis.{retry}"

    def _own_fault(self, error: BaseException) -> None:
        # Otherwise requests would wait for a change that nobody is going to finish.
        text = "".join(traceback.format_exception(error))
        self._fail(ServerError(f"llamasup itself failed.\n{text}"))
        self._stopped = True
        self._settle()
