"""/v1/models, in a shape that the openai and anthropic SDKs both read."""

import time
from datetime import UTC, datetime
from typing import Any

from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.model import Model

_STARTED = int(time.time())


def model_list(fleet: Fleet) -> dict[str, Any]:
    data = [model_entry(model, fleet) for model in fleet.models.values()]
    return {
        # llama-server adds these for clients of Ollama.
        "models": [one for model in fleet.models.values() for one in _own(model, "models")],
        "object": "list",
        "data": data,
        "has_more": False,
        "first_id": data[0]["id"],
        "last_id": data[-1]["id"],
    }


def model_entry(model: Model, fleet: Fleet) -> dict[str, Any]:
    """With all that its latest worker said of itself."""
    name = model.plan.name
    names = {"id": name, "aliases": [name, *model.plan.policy.aliases]}
    own = next(iter(_own(model, "data")), {})
    return {
        "object": "model",
        "created": _STARTED,
        "owned_by": "llamacpp",
        **(names | own if fleet.plan.is_single else own | names),
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_STARTED, UTC).isoformat(),
        "kind": model.plan.kind,
        "state": model.state,
    }


def _own(model: Model, key: str) -> list[dict[str, Any]]:
    worker = model.crew.replicas[0].worker if model.crew else None
    return list(worker.loaded.listing.get(key) or ()) if worker and worker.loaded else []
