"""From a config to a plan for every model, with all the faults of all of them at once."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.locate import Binary, describe, find_server, obtain_server
from llamasup.errors import InputError, ServerError
from llamasup.events import Event, Level, Listener, Notice
from llamasup.options.model import FIELD_BY_SPELLING, Options
from llamasup.options.readers import shown_size
from llamasup.options.roles import PROXY
from llamasup.options.settings import HOST, NAMES, OF_A_MODEL, Settings
from llamasup.options.words import NO_MODEL
from llamasup.spec.access import Access
from llamasup.spec.budget import MODELS, Budget, total
from llamasup.spec.config.config import Entry, ParsedConfig
from llamasup.spec.config.document import Keys
from llamasup.spec.config.policy import Policy
from llamasup.spec.kinds import Kind, kind_of
from llamasup.spec.needs import Memory, estimated_needs, keeps_prompts, memory_name, rpc_places
from llamasup.spec.worker import Draft, WorkerSpec, complete, make_draft
from llamasup.system import machine


@dataclass(frozen=True)
class ModelSpec:
    name: str
    policy: Policy
    replicas: tuple[WorkerSpec, ...]

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.replicas[0].options)

    @functools.cached_property
    def estimates(self) -> list[Memory]:
        return [estimated_needs(replica) for replica in self.replicas]

    @property
    def needs(self) -> Memory:
        return total([*self.estimates, Memory({MODELS: 1})])

    @property
    def caches(self) -> int:
        """How many of its workers get a --cache-ram of our choosing."""
        return sum(map(keeps_prompts, self.replicas))

    def runs_the_same_as(self, other: "ModelSpec") -> bool:
        return len(self.replicas) == len(other.replicas) and all(
            map(WorkerSpec.runs_the_same_as, self.replicas, other.replicas)
        )


@dataclass(frozen=True)
class FleetSpec:
    models: tuple[ModelSpec, ...]
    options: Options  # of which only the proxy's and the log's count
    settings: Settings
    access: Access
    is_single: bool  # `run`: it answers to any name, and the server ends if its model does

    @property
    def limits(self) -> dict[str, int]:
        count = {MODELS: self.settings.max_loaded} if self.settings.max_loaded else {}
        places = (place for model in self.models for place in rpc_places(model.replicas[0]))
        return {**self.settings.memory, **count, **dict.fromkeys(places, 1)}

    def settings_changed_from(self, old: "FleetSpec") -> list[str]:
        """Of those that belong to no model."""
        pairs = [
            *((name, self.settings, old.settings) for name in NAMES - OF_A_MODEL),
            *((name, self.options, old.options) for name in PROXY),
        ]
        names = {name for name, one, other in pairs if getattr(one, name) != getattr(other, name)}
        names |= {"api_key"} if self.access.keys != old.access.keys else set()
        return sorted(name.replace("_", "-") for name in names)

    def pinned_cache_limit(self) -> float:
        """The most that each pinned worker's cache may take, or another model could never load."""
        pinned = [model for model in self.models if model.policy.pinned]
        others = [model.needs[HOST] for model in self.models if not model.policy.pinned]
        needed = sum(model.needs[HOST] for model in pinned) + max(others, default=0)
        left = self.limits.get(HOST, math.inf) - needed
        return left / max(sum(model.caches for model in pinned), 1)

    def capacity(self) -> dict[str, int]:
        """What the machine has free: the host's memory now, and each GPU's at the checks."""
        gpus = {
            memory_name(replica, gpu.name): gpu.free
            for model in self.models
            for replica in model.replicas
            for gpu in replica.placement.gpus
        }
        return gpus | {HOST: machine.available_memory()}


def fleet_of_one(spec: WorkerSpec) -> FleetSpec:
    name = spec.options.alias[0] if spec.options.alias else spec.model.stem
    model = ModelSpec(name, Policy(pinned=True), (spec,))
    fleet = FleetSpec((model,), spec.options, spec.settings, spec.access, is_single=True)
    if faults := [fault for _, fault in _budget_faults(fleet)]:
        raise InputError(*faults)
    return fleet


def plan_fleet(config: ParsedConfig, listener: Listener) -> FleetSpec:
    """Check every model, and only then fetch any."""
    return _Planner(config, listener).spec()


def memory_warnings(fleet: FleetSpec, capacity: Mapping[str, int]) -> Iterator[Notice]:
    for name, limit in fleet.settings.memory.items():
        if limit > capacity.get(name, limit):
            free = f"{shown_size(capacity[name])} of {name} memory is free"
            yield Notice(f"memory allows {shown_size(limit)}, but only {free}.", Level.WARNING)
    for model in fleet.models:
        for name, free_bytes in capacity.items():
            if model.needs[name] > free_bytes:
                text = (
                    f"The model needs about {shown_size(model.needs[name])} of {name} memory, and "
                    f"{shown_size(free_bytes)} is free. It loads alone, and may be slow or fail."
                )
                yield Notice(text, Level.WARNING, model=model.name)


def _budget_faults(fleet: FleetSpec) -> Iterator[tuple[str | None, str]]:
    """Each with the model that it concerns."""
    budget = Budget(fleet.limits, {})
    known = fleet.capacity()
    for name in fleet.settings.memory.keys() - known.keys():
        yield None, f"memory names {name}, which no model can use. Choose from {', '.join(known)}."
    faults = 0
    for model in fleet.models:
        pinned = (one.needs for one in fleet.models if one.policy.pinned and one is not model)
        # A model that is too large by itself is at fault, not those whose room it takes.
        fitting = (needs for needs in pinned if not budget.shortages(needs))
        if refusal := budget.refusal(model.needs, total(fitting)):
            faults += 1
            yield model.name, refusal
    first = [model for model in fleet.models if model.policy.preload or model.policy.pinned]
    if not faults and (short := budget.shortages(total(model.needs for model in first))):
        if MODELS in short:
            limit = "max-loaded"
        elif short & fleet.settings.memory.keys():
            limit = "memory"
        else:
            limit = min(short)  # an RPC worker
        names = ", ".join(model.name for model in first)
        yield None, f"{limit} has no room for {names} at once. Raise it, or preload fewer models."


class _Planner:
    def __init__(self, config: ParsedConfig, listener: Listener) -> None:
        self._config = config
        self._listener = listener
        self._faults = dict.fromkeys(config.faults)  # a fault of [defaults] is told once
        self._failures: list[ServerError] = []
        self._binaries: dict[object, Binary] = {}
        self._said: set[str] = set()

    def spec(self) -> FleetSpec:
        config = self._config
        drafts = [self._drafts(entry) for entry in config.entries]
        self._raise()
        models = []
        for entry, some in zip(config.entries, drafts, strict=True):
            with self._noting(entry):
                tell = functools.partial(self._tell, entry.name)
                specs = tuple(complete(draft, tell, recognise=True) for draft in some)
                models.append(ModelSpec(entry.name, entry.policy, specs))
        self._raise()
        accesses = [model.replicas[0].access for model in models]
        access = dataclasses.replace(
            accesses[0],
            local_origins=all(one.local_origins for one in accesses),
            public_assets=False,
        )
        fleet = FleetSpec(tuple(models), config.options, config.settings, access, is_single=False)
        for name, fault in _budget_faults(fleet):
            keys = ("models", name) if name else _keys_of(fault, config.keys, ())
            self._faults[config.document.place(keys) + fault] = None
        self._raise()
        return fleet

    def _drafts(self, entry: Entry) -> Sequence[Draft]:
        envs = entry.policy.env
        with self._noting(entry):
            if self._faults and find_server(entry.settings.server) is None:
                return []  # nobody should wait for a build to learn of a typo
            path = obtain_server(entry.settings.server, functools.partial(self._tell, None))
            drafts = [
                make_draft(entry.options, self._binary(path, env), entry.settings, env=env)
                for env in envs
            ]
            return drafts * (entry.policy.replicas // len(envs))
        return []

    def _binary(self, path: Path, env: Mapping[str, str]) -> Binary:
        key = path, frozenset(env.items())
        if key not in self._binaries:
            self._binaries[key] = describe(path, env)
        return self._binaries[key]

    def _tell(self, name: str | None, event: Event) -> None:
        """A warning of the proxy's or the binary's would otherwise come once for each model."""
        if isinstance(event, Notice):
            if event.text in self._said:
                return
            self._said.add(event.text)
        self._listener(dataclasses.replace(event, model=name))

    @contextlib.contextmanager
    def _noting(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            for fault in error.faults:
                if fault != NO_MODEL:  # the reading has said so
                    keys = _keys_of(fault, entry.keys, ("models", entry.name))
                    self._faults[self._config.document.place(keys) + fault] = None
        except ServerError as error:
            self._failures.append(ServerError(f"[models.{entry.name}] {error}"))

    def _line(self, fault: str) -> int:
        number = re.match(r":(\d+):", fault.removeprefix(str(self._config.document.file)))
        return int(number[1]) if number else 0

    def _raise(self) -> None:
        """Wrong input comes first, as no retry can mend it."""
        if self._faults:
            raise InputError(*sorted(self._faults, key=self._line))
        if self._failures:
            raise self._failures[0]


def _keys_of(fault: str, keys: Mapping[str, Keys], otherwise: Keys) -> Keys:
    """Of the first option that the fault names and the config sets."""
    for word in re.findall(r"^The model|^memory|^max-loaded|(?<!\S)--[\w-]+", fault):
        field = FIELD_BY_SPELLING.get(word) or word.split()[-1].lstrip("-").replace("-", "_")
        if field in keys:
            return keys[field]
    return otherwise
