"""What a model's replicas ask of Ray."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.binary.devices import CUDA_CHOICE
from llamasup.binary.locate import describe, find_server
from llamasup.errors import InputError, LlamasupError, ServerError
from llamasup.events import Level, Notice, log_event
from llamasup.models.gguf import read_header
from llamasup.models.resolve import fetch_models
from llamasup.options import roles
from llamasup.options.model import Options
from llamasup.options.settings import HOST
from llamasup.options.slots import context_parts, slots
from llamasup.plan.config.config import Entry
from llamasup.plan.kinds import suited_to_its_kind
from llamasup.plan.memory.dry_run import DryRuns
from llamasup.plan.memory.sizing import has_open_context
from llamasup.plan.memory.usage import buffer_bytes
from llamasup.plan.worker_spec import check_options, complete

SPARE_BYTES = 1 << 30  # for Ray's own process and --cache-ram
GPU_HOST_BYTES = 4 << 30  # the least for a worker with GPUs, whose drivers take host memory too


@dataclass(frozen=True)
class Allowance:
    """What Ray sets aside for one replica, and so what its worker may use."""

    threads: int
    gpus: int
    memory: int | None


@dataclass(frozen=True)
class Demands:
    deployment: str
    allowance: Allowance
    options: dict[str, Any]  # of the deployment


def demands_of(entry: Entry) -> Demands:
    options, policy = entry.options, entry.policy
    if options.rpc:
        raise InputError(
            f"[models.{entry.name}] rpc does not go with Ray, which cannot place or count those "
            "workers. Serve this model with `llamasup serve`."
        )
    gpus = _gpus(entry)
    if (options.threads or 0) < 1 and not gpus:
        _warn(entry, "sets no threads, so each replica gets one CPU.")
    allowance = Allowance(max(options.threads or 1, 1), gpus, _memory(entry, gpus))
    scaling: dict[str, Any] = {"num_replicas": policy.replicas}
    if policy.idle_unload and not policy.pinned:
        scaling = {
            "autoscaling_config": {
                "min_replicas": 0,
                "initial_replicas": policy.replicas if policy.preload else 0,
                "max_replicas": policy.replicas,
                "target_ongoing_requests": slots(options),
                "downscale_delay_s": policy.idle_unload,
            }
        }
    resources = {"num_cpus": allowance.threads, "num_gpus": gpus}
    return Demands(
        "model-" + re.sub(r"[^\w.-]", lambda odd: f"_{ord(odd[0]):x}_", entry.name),
        allowance,
        {
            **scaling,
            # Beyond that, requests wait in Ray's queue, from where any replica can take them.
            "max_ongoing_requests": 2 * slots(options),
            "ray_actor_options": resources
            | ({"memory": allowance.memory} if allowance.memory else {}),
        },
    )


def _gpus(entry: Entry) -> int:
    options = entry.options
    shown = {len(env[CUDA_CHOICE].split(",")) for env in entry.policy.env if env.get(CUDA_CHOICE)}
    rest = {
        frozenset(pair for pair in env.items() if pair[0] != CUDA_CHOICE)
        for env in entry.policy.env
    }
    if len(shown) > 1 or len(rest) > 1:
        raise InputError(
            f"[models.{entry.name}] env differs between replicas, and Ray's are all alike. "
            "Give one table; Ray chooses each replica's GPUs."
        )
    if options.n_gpu_layers == 0 or options.device == ("none",):
        return 0
    named = len(options.device or options.tensor_split or ())
    return max(shown, default=named) or int(bool(options.n_gpu_layers))


def _memory(entry: Entry, gpus: int) -> int | None:
    asked_cache = max(entry.options.cache_ram or 0, 0) << 20
    try:
        size: int | None = _measured(entry, gpus) + SPARE_BYTES
    except LlamasupError:  # The binary, the GPUs or the model may be on the other nodes only.
        size = None if gpus else _estimated(entry)
    size = max(size or 0, GPU_HOST_BYTES) if gpus else size
    return size and size + asked_cache


def _measured(entry: Entry, gpus: int) -> int:
    """Return a replica's host memory by a dry run on this node, with all of its context."""
    if not (found := find_server(entry.settings.server)):
        raise ServerError("This node has no llama-server.")
    unset: dict[str, Any] = dict.fromkeys(roles.PROXY)
    options = entry.options.replace(**unset)
    options = options if gpus else options.replace(device=("none",))
    checked = check_options(options, describe(found[0]), entry.settings)
    if gpus and not checked.offload.gpus:
        raise ServerError("This node has no GPU.")
    spec = complete(checked, lambda _: None, None)
    trained = spec.header.count(".context_length") or 0
    total = trained * context_parts(spec.options)
    context = ["--ctx-size", str(total)] if has_open_context(spec) else []
    with ThreadPoolExecutor() as thread:  # The caller may have an event loop running.
        usage = thread.submit(asyncio.run, DryRuns().whole(spec, context)).result()
    return usage.placement(spec).memory[HOST]


def _estimated(entry: Entry) -> int | None:
    options: Options = fetch_models(entry.options, log_event)
    assert isinstance(options.model, Path)
    try:
        options = suited_to_its_kind(options, read_header(options.model))
        files = (options.model, options.spec_draft_model, options.mmproj)
        return sum(buffer_bytes(options, one, options.ctx_size or 0) for one in files) + SPARE_BYTES
    except (InputError, OSError) as error:
        _warn(entry, f"cannot be read on this node, so Ray is not told its memory. {error}")
        return None


def _warn(entry: Entry, text: str) -> None:
    log_event(Notice(f"The model {entry.name} {text}", Level.WARNING))
