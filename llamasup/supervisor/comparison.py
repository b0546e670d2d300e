"""Comparing what a started server reports with what was asked for."""

from collections.abc import Iterator

from llamasup.binary.capabilities import Capability
from llamasup.options.model import flag_name
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor.pool import ConnectionPool
from llamasup.supervisor.readiness import Loaded

# By option: the setting in a reply, and its value if the option had no effect.
_WHEN_DROPPED: dict[str, tuple[str, object]] = {
    "logit_bias": ("logit_bias", []),
    "ignore_eos": ("ignore_eos", False),
    "dry_sequence_breaker": ("dry_sequence_breakers", ["\n", ":", '"', "*"]),
}


def device_in_use(spec: WorkerSpec, loaded: Loaded) -> str:
    known = {gpu.name: f"{gpu.name} ({gpu.description})" for gpu in spec.placement.gpus}
    if loaded.devices is None and known:
        return f"{', '.join(known.values())}, presumably: this llama-server does not report it"
    return ", ".join(known.get(name, name) for name in loaded.devices or ()) or "CPU"


def differences(spec: WorkerSpec, loaded: Loaded) -> Iterator[str]:
    options = spec.options
    if loaded.slots and options.parallel not in (None, -1, loaded.slots):
        yield f"--parallel {options.parallel} was asked for, but there are {loaded.slots} slots."
    if loaded.context:
        yield from _context(spec, loaded.context, loaded.slots or 1)
    if loaded.devices is not None:
        for name in options.device or ():
            if name not in (*loaded.devices, "none"):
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
