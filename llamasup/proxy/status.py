"""What /llamasup/status and /llamasup/logs say. Looking touches no worker."""

from llamasup.events import Notice
from llamasup.proxy.dialects.base import Json
from llamasup.spec.budget import MODELS, in_bytes, total
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.log_buffer import Entry
from llamasup.supervisor.state import Model, Worker


def status(fleet: Fleet, *, is_healthy: bool) -> Json:
    budget, held = fleet.state.budget, total(one.holds for one in fleet.state.deployments)
    return {
        "healthy": is_healthy,
        "max_loaded": budget.limits.get(MODELS),
        "memory": [
            {"name": name, "used": held[name], "budget": size, "is_limit": name in budget.limits}
            for name, size in sorted(in_bytes(budget.room).items())
        ],
        "models": [model_status(fleet, model) for model in fleet.models.values()],
    }


def model_status(fleet: Fleet, model: Model) -> Json:
    running, waiting = model.queue.counts()
    workers = [_worker(one) for one in fleet.state.shown_workers(model)]
    is_idle = model.deployment and model.deployment.has_loaded and not model.queue.tickets
    return {
        "name": model.name,
        "aliases": model.spec.policy.aliases,
        "kind": model.spec.kind,
        "pinned": model.spec.policy.pinned,
        "state": fleet.state_of(model),
        "progress": model.progress,
        "memory": in_bytes(fleet.state.holds(model) or total(model.needs)),
        "running": running,
        "waiting": waiting,
        "idle_seconds": fleet.now() - model.last_used if is_idle else None,
        "restarts": model.restarts,
        "last_error": model.last_error,
        "command": workers[0]["command"] if workers else model.spec.replicas[0].argv,
        "workers": workers,
    }


def log_entry(entry: Entry) -> Json:
    number, moment, event = entry
    return {
        "number": number,
        "time": moment,
        "level": event.level.name.lower(),
        "source": "llamasup" if isinstance(event, Notice) else "llama-server",
        "model": event.model,
        "text": event.text,
    }


def _worker(worker: Worker) -> Json:
    return {
        "pid": worker.runner.pid,
        "serving": worker.is_serving,
        "device": worker.runner.device,
        "slots": worker.runner.slots,
        "requests": len(worker.leases),
        "cache_ram": worker.replica.cache_ram,
        "env": worker.replica.spec.env,
        "command": worker.runner.process.argv,
    }
