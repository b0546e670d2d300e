"""What a model's replicas ask of Ray."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.errors import InputError
from llamasup.events import Level, Notice, log_event
from llamasup.models.gguf import read_header
from llamasup.models.resolve import fetch_models
from llamasup.options.model import Options
from llamasup.spec.config.config import Entry
from llamasup.spec.kinds import suited_to_its_kind
from llamasup.spec.needs import GPU_CHOICE, buffer_bytes

SPARE_BYTES = 1 << 30  # for the processes, the estimate's error and --cache-ram
GPU_HOST_BYTES = 4 << 30  # what a worker is taken to need beside its GPUs
DEFAULT_SLOTS = 4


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
    slots = max(options.parallel or 0, 0) or DEFAULT_SLOTS
    scaling: dict[str, Any] = {"num_replicas": policy.replicas}
    if policy.idle_unload and not policy.pinned:
        scaling = {
            "autoscaling_config": {
                "min_replicas": 0,
                "initial_replicas": policy.replicas if policy.preload else 0,
                "max_replicas": policy.replicas,
                "target_ongoing_requests": slots,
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
            "max_ongoing_requests": 2 * slots,
            "ray_actor_options": resources
            | ({"memory": allowance.memory} if allowance.memory else {}),
        },
    )


def _gpus(entry: Entry) -> int:
    options = entry.options
    shown = {len(env[GPU_CHOICE].split(",")) for env in entry.policy.env if env.get(GPU_CHOICE)}
    rest = {
        frozenset(pair for pair in env.items() if pair[0] != GPU_CHOICE) for env in entry.policy.env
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
    if gpus:
        return GPU_HOST_BYTES + asked_cache
    options: Options = fetch_models(entry.options, log_event)
    assert isinstance(options.model, Path)
    try:
        options = suited_to_its_kind(options, read_header(options.model))
        projector = options.mmproj.stat().st_size if options.mmproj else 0
        return buffer_bytes(options) + projector + asked_cache + SPARE_BYTES
    except (InputError, OSError) as error:  # it may well be on the other nodes
        _warn(entry, f"cannot be read on this node, so Ray is not told its memory. {error}")
        return None


def _warn(entry: Entry, text: str) -> None:
    log_event(Notice(f"The model {entry.name} {text}", Level.WARNING))
