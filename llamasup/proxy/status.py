"""What /llamasup/status and /llamasup/logs say. Looking touches no worker."""

from llamasup.binary.devices import is_metal
from llamasup.events import Notice
from llamasup.options.settings import HOST
from llamasup.proxy.dialects.base import Json
from llamasup.spec.memory.budget import MODELS, in_bytes, total
from llamasup.spec.memory.needs import Memory
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.log_buffer import Entry
from llamasup.supervisor.state import Deployment, Model, Worker


def status(fleet: Fleet, *, is_healthy: bool) -> Json:
    budget, deployments = fleet.state.budget, fleet.state.deployments
    held = total(one.holds for one in deployments)
    allowances = Memory({HOST: sum(map(cache_allowance, deployments))})
    memories = [
        {
            "name": name,
            "used": held[name],
            "allocated": held[name] - allowances[name],
            "cache_allowance": allowances[name],
            "budget": size,
            "is_limit": name in budget.limits,
        }
        for name, size in sorted(in_bytes(budget.room).items())
    ]
    return {
        "healthy": is_healthy,
        "max_loaded": budget.limits.get(MODELS),
        "memory": memories,
        "models": [model_status(fleet, model) for model in fleet.models.values()],
    }


def set_aside(needs: Memory) -> dict[str, int]:
    """Leave out Metal's share, which the host's figure includes."""
    return {name: size for name, size in in_bytes(needs).items() if not is_metal(name)}


def cache_allowance(deployment: Deployment) -> int:
    return sum(replica.cache_allowance for replica in deployment.replicas)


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
        "memory": set_aside(fleet.state.holds(model) or fleet.state.needs_of(model.spec)),
        "placement": vars(fleet.state.placement_of(model)),
        "cache_allowance": sum(map(cache_allowance, fleet.state.deployments_of(model))),
        "warnings": model.warnings,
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
        "placement": vars(worker.runner.placement),
        "requests": len(worker.leases),
        "cache_ram": worker.replica.cache_ram,
        "env": worker.replica.spec.env,
        "command": worker.runner.process.argv,
    }
