"""All the models of one server: their names, their shared bounds, and reloads."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from llamasup.errors import ServerError
from llamasup.events import Cause, Level, Listener, Notice, State
from llamasup.options.settings import HOST
from llamasup.spec.budget import MODELS
from llamasup.spec.config.policy import Policy
from llamasup.spec.fleet import FleetSpec, ModelSpec, memory_warnings
from llamasup.spec.needs import Memory
from llamasup.supervisor.diagnosis import WorkerError
from llamasup.supervisor.gate import SHUTTING_DOWN, Unavailable
from llamasup.supervisor.model import Model
from llamasup.supervisor.scheduler import Scheduler
from llamasup.system import machine
from llamasup.system.tasks import Background, all_of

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
    def __init__(self, spec: FleetSpec, listener: Listener) -> None:
        self.spec = spec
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
        self.scheduler = Scheduler(self._everyone, spec)
        self._take(spec)

    @property
    def why_unhealthy(self) -> str | None:
        if self.is_closed:
            return SHUTTING_DOWN
        serves = self.only.crew and self.only.crew.is_serving if self.spec.catch_all else True
        return None if self.has_started and serves else "Loading model"

    @property
    def only(self) -> Model:
        return next(iter(self.models.values()))

    def find(self, name: str | None) -> Model | None:
        if self.spec.catch_all or (name is None and len(self.models) == 1):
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

    def changes(self, spec: FleetSpec, *, restart_all: bool = False) -> Changes:
        new = self._keyed(spec)
        changes = Changes(removed=[name for name in self.models if name not in new])
        changes.settings = spec.settings_changed_from(self.spec)
        for name, model_spec in new.items():
            model = self.models.get(name)
            if model is None:
                changes.added.append(name)
            elif (
                restart_all
                or not model_spec.runs_the_same_as(model.spec)
                or any(replica.failure for replica in model.replicas)
                or (model_spec.policy.pinned and _cache(model) > max(spec.pinned_cache_limit(), 0))
            ):
                changes.restarted.append(name)
            elif model_spec.policy != model.spec.policy:
                changes.updated.append(name)
        return changes

    async def reload(self, spec: FleetSpec, changes: Changes) -> None:
        """One at a time. A model whose new workers cannot start keeps its old ones."""
        if self.is_closed or not await self._tasks.run(self._apply(spec, changes)):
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

    def _keyed(self, spec: FleetSpec) -> dict[str, ModelSpec]:
        """`run`'s model stays the same one, whatever its new file is called."""
        if spec.catch_all and self.models:
            return {name: dataclasses.replace(spec.models[0], name=name) for name in self.models}
        return {model.name: model for model in spec.models}

    def _take(self, spec: FleetSpec) -> None:
        """All of a plan that needs no waiting: its limits, its names and its new models."""
        specs = self._keyed(spec)
        self.spec = self.scheduler.spec = spec
        # Each as it was first seen, before our own loads took from it.
        self.scheduler.capacity = spec.capacity() | self.scheduler.capacity
        for warning in memory_warnings(spec, self.scheduler.capacity):
            self._listener(warning)
        old, self.models = self.models, {}
        for name, model_spec in specs.items():
            self.models[name] = old.pop(name) if name in old else self._new_model(model_spec)
        self._by_name = {
            alias: self.models[name]
            for name, model_spec in specs.items()
            for alias in (name, *model_spec.policy.aliases)
        }
        for model in old.values():
            self._tasks.start(self._remove(model))
        self.scheduler.wake()

    def _new_model(self, spec: ModelSpec) -> Model:
        model = Model(spec, self._listener, self._notice, retries=not self.spec.catch_all)
        self._everyone.append(model)
        return model

    def _notice(self, model: Model) -> None:
        self.scheduler.notice(model)
        if model.failure and self.spec.catch_all and not self._ended.is_set():
            self._failure = model.failure
            self._ended.set()

    async def _remove(self, model: Model) -> None:
        model.adopt(dataclasses.replace(model.spec, policy=Policy()))
        await model.until(lambda: not (model.line or model.running))
        await model.stop()
        self._everyone.remove(model)
        self.scheduler.wake()

    async def _preload(self, model: Model) -> None:
        if model.spec.policy.preload or model.spec.policy.pinned:
            try:
                await model.load()
            except ServerError as error:
                if self.spec.catch_all:
                    raise
                raise ServerError(f"The model {model.spec.name} was not loaded. {error}") from error

    async def _apply(self, spec: FleetSpec, changes: Changes) -> None:
        specs = self._keyed(spec)
        earlier = {name: model.spec.policy for name, model in self.models.items()}
        self._take(spec)
        in_use = [name for name in changes.restarted if self.models[name].holds]
        for name in specs.keys() - in_use:
            self.models[name].adopt(specs[name])
        failures: list[ServerError] = []
        self.scheduler.is_reloading = True
        try:
            # Those that shrink go first, as those that grow may need their room.
            in_use.sort(
                key=lambda name: specs[name].needs.total() - self.models[name].holds.total()
            )
            for name in in_use:
                with self._noting(failures, f"{name} keeps its old options."):
                    await self._restart(self.models[name], specs[name])
        finally:
            self.scheduler.is_reloading = False
            self.scheduler.wake()
        for name, model in self.models.items():
            policy = model.spec.policy
            if policy.pinned or name in changes.restarted or earlier.get(name) != policy:
                with self._noting(failures, ""):
                    await self._preload(model)
        if failures:
            raise failures[0] if spec.catch_all else ServerError("\n".join(map(str, failures)))

    @contextlib.contextmanager
    def _noting(self, failures: list[ServerError], outcome: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            failures.append(
                error if self.spec.catch_all else ServerError(f"{outcome} {error}".strip())
            )

    async def _restart(self, model: Model, spec: ModelSpec) -> None:
        await model.until(lambda: model.state is not State.LOADING)
        if not model.is_loaded:
            model.adopt(spec)
            return
        if (cache_ram := self._room_beside(model, spec)) is not None:
            try:
                await model.replace(spec, cache_ram)
                return
            except WorkerError as error:
                if error.diagnosis.kind is not Cause.OUT_OF_MEMORY:
                    raise
        model.report(Notice("There is no memory for two workers, so requests wait for the swap"))
        await model.swap(spec)

    def _room_beside(self, model: Model, spec: ModelSpec) -> int | None:
        """The new workers' cache size, if they fit beside the old ones."""
        budget, needs = self.scheduler.budget, spec.needs
        afterwards = self.scheduler.held(without=model) + needs
        meanwhile = afterwards + model.holds - Memory({MODELS: 1})
        # Without a limit, the old workers' caches count for what they hold, not for what they may.
        on_host = meanwhile[HOST] if HOST in budget.limits else afterwards[HOST]
        counted = Memory({**meanwhile, HOST: on_host})
        if budget.shortages(counted) or needs[HOST] > machine.available_memory():
            return None
        return self.scheduler.cache_size(model, spec, counted)


def _cache(model: Model) -> int:
    return max((replica.cache_ram for replica in model.replicas), default=0)
