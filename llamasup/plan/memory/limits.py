"""Refusing, before anything is loaded, what can never keep within the user's limits."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from llamasup.errors import Fault, ServerError
from llamasup.options.settings import HOST
from llamasup.plan.fleet import FleetSpec, ModelSpec
from llamasup.plan.memory.budget import MODELS, Budget, counts_only, total
from llamasup.plan.memory.dry_run import DryRuns
from llamasup.plan.memory.needs import Memory, needs_of
from llamasup.plan.memory.sizing import smallest_context
from llamasup.plan.memory.usage import Usage, estimated_usage
from llamasup.plan.worker_spec import WorkerSpec

MAX_SUSPECTS = 4  # They delay the start. Any further model is refused when it is asked for.


def limit_faults(fleet: FleetSpec) -> Iterator[tuple[str | None, Fault]]:
    """Yield each fault with the name of the model that it concerns, if any.

    An estimate refuses nothing. It only picks the models that are measured before the start.
    """
    known = fleet.capacity()
    for name in fleet.settings.memory.keys() - known.keys():
        text = f"memory names {name}, which no model can use. Choose from {', '.join(known)}."
        yield None, Fault(text, "memory")
    measured: dict[str, Memory] = {}
    if fleet.settings.memory:
        rough = {model.name: total(map(_estimate, model.replicas)) for model in fleet.models}
        if suspects := {name for name, _ in list(_faults(fleet, rough))[:MAX_SUSPECTS]}:
            suspects.update(model.name for model in _loaded_first(fleet))
            measured = asyncio.run(_measure([one for one in fleet.models if one.name in suspects]))
    yield from _faults(fleet, measured)


def _faults(fleet: FleetSpec, sizes: Mapping[str, Memory]) -> Iterator[tuple[str | None, Fault]]:
    budget, faults = Budget(fleet.limits, {}), 0
    needs = {
        one.name: counts_only(one.needs) | sizes.get(one.name, Memory()) for one in fleet.models
    }
    for model in fleet.models:
        pinned = (needs[one.name] for one in fleet.models if one.policy.pinned and one is not model)
        # A pinned model that is too large by itself gets its own fault, and causes no others.
        fitting = (one for one in pinned if not budget.shortages(one))
        if refusal := budget.refusal(needs[model.name], total(fitting)):
            faults += 1
            yield model.name, Fault(refusal)
    first = _loaded_first(fleet)
    if not faults and (short := budget.shortages(total(needs[model.name] for model in first))):
        if MODELS in short:
            limit, field = "max-loaded", "max_loaded"
        elif short & fleet.settings.memory.keys():
            limit, field = "memory", "memory"
        else:
            limit, field = min(short), None  # an RPC worker
        names = ", ".join(model.name for model in first)
        text = f"{limit} has no room for {names} at once. Raise it, or preload fewer models."
        yield None, Fault(text, field)


def _loaded_first(fleet: FleetSpec) -> list[ModelSpec]:
    return [model for model in fleet.models if model.policy.preload or model.policy.pinned]


def _estimate(spec: WorkerSpec) -> Memory:
    return _least_needs(spec, estimated_usage(spec, smallest_context(spec)))


async def _measure(models: Sequence[ModelSpec]) -> dict[str, Memory]:
    dry_runs = DryRuns()

    async def least(spec: WorkerSpec) -> Memory:
        context = smallest_context(spec)
        with contextlib.suppress(ServerError):
            if not spec.options.rpc:  # A dry run would wait for an RPC worker that has a client.
                arguments = ("--ctx-size", str(context)) if context else ()
                return _least_needs(spec, await dry_runs.whole(spec, arguments))
        return Memory()

    async def of(model: ModelSpec) -> Memory:
        return total([await least(spec) for spec in model.replicas])

    sizes = await asyncio.gather(*map(of, models))
    return {model.name: size for model, size in zip(models, sizes, strict=True)}


def _least_needs(spec: WorkerSpec, usage: Usage) -> Memory:
    """With several GPUs, what each one gets is only decided at the load."""
    needs = needs_of(spec, usage.placement(spec))
    return Memory({HOST: needs[HOST]}) if len(usage.gpus) > 1 else needs
