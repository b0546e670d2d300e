"""All the models of one server: their names, their shared bounds, and reloads."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from llamasup import machine
from llamasup.checks.budget import MODELS
from llamasup.checks.needs import Memory
from llamasup.config.plan import FleetPlan, ModelPlan, memory_warnings
from llamasup.config.policy import Policy
from llamasup.errors import ServerError
from llamasup.events import Cause, Level, Listener, Notice, State
from llamasup.options.settings import HOST
from llamasup.supervisor.diagnosis import WorkerError
from llamasup.supervisor.gate import SHUTTING_DOWN, Unavailable
from llamasup.supervisor.model import Model
from llamasup.supervisor.scheduler import Scheduler
from llamasup.tasks import Background, all_of

MAX_REQUESTS = 1000  # llama-server has a thread for each, and starves soon after this many


@dataclass
class Changes:
    """What a reload does: to models, by their names, and to the server's own settings."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)  # its workers differ, if it is loaded
    updated: list[str] = field(default_factory=list)  # only its aliases or its policy do
    settings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = (f"{what} {', '.join(names)}" for what, names in vars(self).items() if names)
        return "; ".join(parts) or "nothing had changed"


class Admitted:
    """The requests that are running or waiting."""

    def __init__(self) -> None:
        self.count = 0
        self._none_left = asyncio.Event()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if not self.count:
            self._none_left.set()

    async def until_none(self) -> None:
        self._none_left.clear()
        if self.count:
            await self._none_left.wait()


class Fleet:
    def __init__(self, plan: FleetPlan, listener: Listener) -> None:
        self.plan = plan
        self.models: dict[str, Model] = {}
        self.admitted = Admitted()
        self.has_started = False
        self.is_closed = False
        self._listener = listener
        self._by_name: dict[str, Model] = {}  # aliases too
        self._everyone: list[Model] = []  # with removed models that still have requests
        self._ended = asyncio.Event()
        self._failure: ServerError | None = None
        self._tasks = Background(lambda error: listener(Notice(repr(error), Level.ERROR)))
        self.scheduler = Scheduler(self._everyone, plan)
        self._take(plan)

    @property
    def why_unhealthy(self) -> str | None:
        if self.is_closed:
            return SHUTTING_DOWN
        serves = self.only.crew and self.only.crew.is_serving if self.plan.is_single else True
        return None if self.has_started and serves else "Loading model"

    @property
    def only(self) -> Model:
        return next(iter(self.models.values()))

    def find(self, name: str | None) -> Model | None:
        if self.plan.is_single or (name is None and len(self.models) == 1):
            return self.only
        return self._by_name.get(name or "")

    def admit(self) -> Admitted:
        """Enter this at once: the request counts for as long as it is inside."""
        if self.is_closed:
            raise Unavailable(SHUTTING_DOWN)
        if self.admitted.count >= MAX_REQUESTS:
            raise Unavailable(f"{MAX_REQUESTS} requests are running or waiting. Try again soon.")
        return self.admitted

    async def start(self) -> None:
        """A first start is not retried: whoever asked for it is still there to be told."""
        await all_of(*(self._preload(model) for model in self.models.values()))
        self.has_started = True

    async def watch(self) -> NoReturn:
        """Raise the diagnosis if `run` gives up on its model. Of several, one may be down."""
        await self._ended.wait()
        raise self._failure or ServerError("The server was stopped.")

    def changes(self, plan: FleetPlan, *, restart_all: bool = False) -> Changes:
        new = self._keyed(plan)
        changes = Changes(removed=[name for name in self.models if name not in new])
        changes.settings = plan.settings_changed_from(self.plan)
        for name, model_plan in new.items():
            model = self.models.get(name)
            if model is None:
                changes.added.append(name)
            elif (
                restart_all
                or not model_plan.runs_the_same_as(model.plan)
                or any(replica.failure for replica in model.replicas)
                or (model_plan.policy.pinned and _cache(model) > max(plan.pinned_cache_limit(), 0))
            ):
                changes.restarted.append(name)
            elif model_plan.policy != model.plan.policy:
                changes.updated.append(name)
        return changes

    async def reload(self, plan: FleetPlan, changes: Changes) -> None:
        """One at a time. A model whose new workers cannot start keeps its old ones."""
        if self.is_closed or not await self._tasks.run(self._apply(plan, changes)):
            raise ServerError(f"It was not reloaded. {SHUTTING_DOWN}")

    async def drain(self, seconds: float) -> None:
        """Admit no more requests, and give the open ones this long to finish."""
        self.is_closed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.admitted.until_none()
        crews = [model.crew for model in self._everyone if model.crew and model.is_loaded]
        await all_of(*(crew.save_prompts() for crew in crews))

    async def stop(self) -> None:
        """Requests that are still open get an error."""
        self.is_closed = True
        try:
            await self._tasks.cancel()
        finally:
            await asyncio.gather(*(model.stop() for model in self._everyone))
            self.scheduler.close()
            self._ended.set()

    def kill(self) -> None:
        """So that `stop` has nothing to wait for."""
        for model in self._everyone:
            for worker in model.workers:
                worker.kill()

    def _keyed(self, plan: FleetPlan) -> dict[str, ModelPlan]:
        """`run`'s model stays the same one, whatever its new file is called."""
        if plan.is_single and self.models:
            return {name: dataclasses.replace(plan.models[0], name=name) for name in self.models}
        return {model.name: model for model in plan.models}

    def _take(self, plan: FleetPlan) -> None:
        """All of a plan that needs no waiting: its limits, its names and its new models."""
        plans = self._keyed(plan)
        self.plan = self.scheduler.plan = plan
        # Each as it was first seen, before our own loads took from it.
        self.scheduler.capacity = plan.capacity() | self.scheduler.capacity
        for warning in memory_warnings(plan, self.scheduler.capacity):
            self._listener(warning)
        old, self.models = self.models, {}
        for name, model_plan in plans.items():
            self.models[name] = old.pop(name) if name in old else self._new_model(model_plan)
        self._by_name = {
            alias: self.models[name]
            for name, model_plan in plans.items()
            for alias in (name, *model_plan.policy.aliases)
        }
        for model in old.values():
            self._tasks.start(self._remove(model))
        self.scheduler.wake()

    def _new_model(self, plan: ModelPlan) -> Model:
        model = Model(plan, self._listener, self._notice, retries=not self.plan.is_single)
        self._everyone.append(model)
        return model

    def _notice(self, model: Model) -> None:
        self.scheduler.notice(model)
        if model.failure and self.plan.is_single and not self._ended.is_set():
            self._failure = model.failure
            self._ended.set()

    async def _remove(self, model: Model) -> None:
        model.adopt(dataclasses.replace(model.plan, policy=Policy()))
        await model.until(lambda: not (model.line or model.running))
        await model.stop()
        self._everyone.remove(model)
        self.scheduler.wake()

    async def _preload(self, model: Model) -> None:
        if model.plan.policy.preload or model.plan.policy.pinned:
            try:
                await model.load()
            except ServerError as error:
                if self.plan.is_single:
                    raise
                raise ServerError(f"The model {model.plan.name} was not loaded. {error}") from error

    async def _apply(self, plan: FleetPlan, changes: Changes) -> None:
        plans = self._keyed(plan)
        earlier = {name: model.plan.policy for name, model in self.models.items()}
        self._take(plan)
        in_use = [name for name in changes.restarted if self.models[name].holds]
        for name in plans.keys() - in_use:
            self.models[name].adopt(plans[name])
        failures: list[ServerError] = []
        self.scheduler.is_reloading = True
        try:
            # Those that shrink go first, as those that grow may need their room.
            in_use.sort(
                key=lambda name: plans[name].needs.total() - self.models[name].holds.total()
            )
            for name in in_use:
                with self._noting(failures, f"{name} keeps its old options."):
                    await self._restart(self.models[name], plans[name])
        finally:
            self.scheduler.is_reloading = False
            self.scheduler.wake()
        for name, model in self.models.items():
            policy = model.plan.policy
            if policy.pinned or name in changes.restarted or earlier.get(name) != policy:
                with self._noting(failures, ""):
                    await self._preload(model)
        if failures:
            raise failures[0] if plan.is_single else ServerError("\n".join(map(str, failures)))

    @contextlib.contextmanager
    def _noting(self, failures: list[ServerError], outcome: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            failures.append(
                error if self.plan.is_single else ServerError(f"{outcome} {error}".strip())
            )

    async def _restart(self, model: Model, plan: ModelPlan) -> None:
        await model.until(lambda: model.state is not State.LOADING)
        if not model.is_loaded:
            model.adopt(plan)
            return
        if (cache_ram := self._room_beside(model, plan)) is not None:
            try:
                await model.replace(plan, cache_ram)
                return
            except WorkerError as error:
                if error.diagnosis.kind is not Cause.OUT_OF_MEMORY:
                    raise
        model.report(Notice("There is no memory for two workers, so requests wait for the swap"))
        await model.swap(plan)

    def _room_beside(self, model: Model, plan: ModelPlan) -> int | None:
        """The new workers' cache size, if they fit beside the old ones."""
        budget, needs = self.scheduler.budget, plan.needs
        afterwards = self.scheduler.held(without=model) + needs
        meanwhile = afterwards + model.holds - Memory({MODELS: 1})
        # Without a limit, the old workers' caches count for what they hold, not for what they may.
        on_host = meanwhile[HOST] if HOST in budget.limits else afterwards[HOST]
        counted = Memory({**meanwhile, HOST: on_host})
        if budget.shortages(counted) or needs[HOST] > machine.available_memory():
            return None
        return self.scheduler.cache_size(model, plan, counted)


def _cache(model: Model) -> int:
    return max((replica.cache_ram for replica in model.replicas), default=0)
