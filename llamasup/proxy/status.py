"""What /llamasup/status and /llamasup/logs say. Looking touches no worker."""

import time
from typing import Any

from llamasup.events import Notice
from llamasup.spec.budget import MODELS, in_bytes
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.journal import Entry
from llamasup.supervisor.model import Model
from llamasup.supervisor.replica import Replica


def status(fleet: Fleet) -> dict[str, Any]:
    budget, held = fleet.scheduler.budget, fleet.scheduler.held()
    return {
        "healthy": fleet.why_unhealthy is None,
        "max_loaded": budget.limits.get(MODELS),
        "memory": [
            {"name": name, "used": held[name], "budget": size, "is_limit": name in budget.limits}
            for name, size in sorted(in_bytes(budget.room).items())
        ],
        "models": [model_status(model) for model in fleet.models.values()],
    }


def model_status(model: Model) -> dict[str, Any]:
    policy = model.spec.policy
    held_back = sum(one.backlog.waiting + one.gate.waiting for one in model.replicas)
    memory = model.holds or model.needs
    workers = [_worker(replica) for replica in model.replicas if replica.worker]
    return {
        "name": model.spec.name,
        "aliases": policy.aliases,
        "kind": model.spec.kind,
        "pinned": policy.pinned,
        "state": model.state,
        "progress": model.progress,
        "memory": in_bytes(memory),
        "running": model.running - held_back,
        "waiting": len(model.line) + held_back,
        "idle_seconds": (
            time.monotonic() - model.last_used if model.is_loaded and not model.running else None
        ),
        "restarts": model.restarts,
        "last_error": model.last_error,
        "command": workers[0]["command"] if workers else model.spec.replicas[0].argv,
        "workers": workers,
    }


def log_entry(entry: Entry) -> dict[str, Any]:
    number, moment, event = entry
    return {
        "number": number,
        "time": moment,
        "level": event.level.name.lower(),
        "source": "llamasup" if isinstance(event, Notice) else "llama-server",
        "model": event.model,
        "text": event.text,
    }


def _worker(replica: Replica) -> dict[str, Any]:
    worker = replica.worker
    assert worker is not None
    return {
        "pid": worker.pid,
        "serving": replica.gate.is_serving,
        "device": worker.device,
        "slots": worker.slots,
        "requests": replica.users,
        "cache_ram": replica.cache_ram,
        "env": replica.spec.env,
        "command": worker.argv,
    }
