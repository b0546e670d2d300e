"""Comparing what a started server reports with what was asked for."""

import dataclasses
import math
from collections.abc import Iterator

from llamasup.binary.capabilities import Capability
from llamasup.options.generated import SplitMode
from llamasup.options.model import flag_name
from llamasup.placement import CPU, Placement
from llamasup.plan.memory.layout import Layout
from llamasup.plan.memory.sizing import has_open_context
from llamasup.plan.memory.usage import Usage, device, reported_usage
from llamasup.plan.worker_spec import WorkerSpec
from llamasup.supervisor.worker.pool import ConnectionPool
from llamasup.supervisor.worker.readiness import Loaded
from llamasup.system import nvml
from llamasup.system.tasks import ask_in_thread

# By option: the setting in a reply, and its value if the option had no effect.
_WHEN_DROPPED: dict[str, tuple[str, object]] = {
    "logit_bias": ("logit_bias", []),
    "ignore_eos": ("ignore_eos", False),
    "dry_sequence_breaker": ("dry_sequence_breakers", ["\n", ":", '"', "*"]),
}


def usage_of(layout: Layout, loaded: Loaded) -> Usage:
    """Of a tensor split, a loaded worker reports only the largest slice, so the dry run counts."""
    is_sliced = layout.spec.options.split_mode is SplitMode.TENSOR and layout.usage.measured
    return (
        reported_usage(layout.spec, loaded.report)
        if loaded.report and not is_sliced
        else layout.usage
    )


async def placement_of(spec: WorkerSpec, usage: Usage, loaded: Loaded, pid: int) -> Placement:
    """Prefer the driver's own figure for a GPU, which has the kernels that were loaded since."""
    placement = usage.placement(spec)
    memory = dict(placement.memory)
    for gpu in (gpu for gpu in spec.offload.gpus if gpu.has_nvml):
        if size := await ask_in_thread(nvml.process_memory, gpu.bus_id, pid):
            memory[gpu.label] = size
    context, slots = loaded.context or placement.context, loaded.slots or placement.slots
    return dataclasses.replace(placement, memory=memory, context=context, slots=slots)


def device_in_use(spec: WorkerSpec, usage: Usage) -> str:
    known = {gpu.label: f"{gpu.label} ({gpu.description})" for gpu in spec.offload.gpus}
    if not usage.measured:
        guess = f"{', '.join(known.values())}, presumably: this llama-server does not report it"
        return guess if known else CPU
    return ", ".join(known.get(label, label) for label in usage.holders) or CPU


def differences(layout: Layout, usage: Usage, loaded: Loaded) -> Iterator[str]:
    spec, options = layout.spec, layout.spec.options
    if loaded.slots and options.parallel not in (None, -1, loaded.slots):
        yield f"--parallel {options.parallel} was asked for, but there are {loaded.slots} slots."
    if loaded.context:
        yield from _context(spec, loaded.context, loaded.slots or 1)
    was_fitted = (
        not layout.usage.measured and has_open_context(spec) and "--fit" in spec.binary.flags
    )
    if was_fitted and (loaded.context or math.inf) < usage.trained_context:
        yield f"--fit cut the context from {usage.trained_context} to {loaded.context} tokens."
    holders = [device(spec, label).name for label in usage.holders]
    for name in options.device or () if usage.measured else ():
        if name not in (*holders, "none"):
            yield f"--device {name} was asked for, but holds no part of the model."


async def dropped_sampling(spec: WorkerSpec, pool: ConnectionPool) -> list[str]:
    """Older binaries parse some sampling options and never apply them. One token shows which."""
    asked = [name for name in _WHEN_DROPPED if getattr(spec.options, name)]
    if Capability.APPLIES_ALL_SAMPLING in spec.binary.capabilities or not asked:
        return []
    try:
        reply = await pool.request_json("/completion", None, {"prompt": "a", "n_predict": 1})
    except OSError:
        return []  # it generates nothing; or it died, which says more
    used = reply.get("generation_settings", {})
    return [
        f"{flag_name(name)} was asked for, but this llama-server does not apply it. "
        "Set it in each request, or use the pinned build."
        for name in asked
        if used.get(_WHEN_DROPPED[name][0]) == _WHEN_DROPPED[name][1]
    ]


def _context(spec: WorkerSpec, got: int, slots: int) -> Iterator[str]:
    per_slot, total = spec.options.kv_unified_per_slot, spec.options.ctx_size
    asked = per_slot or total
    if not asked or got == asked:
        return
    if got < asked and got == spec.header.count(".context_length") and not per_slot:
        return  # the checks have warned of this
    if got > asked:
        why = ", as the server rounds it up"
    else:
        why = f", as the {slots} slots split the context" if slots > 1 and not per_slot else ""
    flag = "--kv-unified-per-slot" if per_slot else "--ctx-size"
    yield f"{flag} {asked} was asked for, but one request can use {got} tokens{why}."
