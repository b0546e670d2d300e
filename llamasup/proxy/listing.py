"""/v1/models, in a shape that the openai and anthropic SDKs both read."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.model import Model

_STARTED = int(time.time())


def model_list(fleet: Fleet) -> dict[str, Any]:
    # llama-server adds these for clients of Ollama.
    ollamas = [one for model in fleet.models.values() for one in _own(model, "models")]
    return {"models": ollamas, **listed([model_entry(one, fleet) for one in fleet.models.values()])}


def model_entry(model: Model, fleet: Fleet) -> dict[str, Any]:
    """With all that its latest worker said of itself."""
    ours = entry_for(model.spec.name, model.spec.policy.aliases)
    own = next(iter(_own(model, "data")), {})
    entry = ours | own if fleet.spec.catch_all else own | ours
    return entry | {"kind": model.spec.kind, "state": model.state}


def listed(entries: list[dict[str, Any]]) -> dict[str, Any]:
    ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
    return {"object": "list", "data": entries, "has_more": False, **ends}


def entry_for(name: str, aliases: Sequence[str]) -> dict[str, Any]:
    return {
        "id": name,
        "aliases": [name, *aliases],
        "object": "model",
        "created": _STARTED,
        "owned_by": "llamacpp",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_STARTED, UTC).isoformat(),
    }


def _own(model: Model, key: str) -> list[dict[str, Any]]:
    worker = model.crew.replicas[0].worker if model.crew else None
    return list(worker.loaded.listing.get(key) or ()) if worker and worker.loaded else []
