"""Which model a request is for, and what tells which replica should get it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llamasup.proxy import routes
from llamasup.proxy.content import Content
from llamasup.proxy.relay import Request
from llamasup.proxy.reply import Refusal
from llamasup.spec.kinds import Kind
from llamasup.supervisor.affinity import Hint
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.model import Model

PREFIX_LENGTHS = (4096, 1024, 256, 64)  # in characters; a shorter prefix is cheap to read again
_ROUTES = {
    Kind.CHAT: ("a chat model", "/v1/chat/completions"),
    Kind.EMBEDDING: ("an embedding model", "/v1/embeddings"),
    Kind.RERANK: ("a rerank model", "/v1/rerank"),
}
_KINDS = {
    **dict.fromkeys(routes.GENERATING, Kind.CHAT),
    **dict.fromkeys(routes.EMBEDDING, Kind.EMBEDDING),
    **dict.fromkeys(routes.RERANKING, Kind.RERANK),
}


def model_for(request: Request, content: Content, fleet: Fleet) -> Model:
    """Raises a Refusal before anything is loaded for a request that cannot be answered."""
    if fleet.spec.catch_all:
        return fleet.only
    if not routes.is_on_the_pin(request.route) and _has_only_the_pins_routes(fleet):
        raise Refusal(404, f"There is no route {request.path[:200]}. Check its spelling.")
    name = request.parameter("model") or content.get("model")
    if not name and len(fleet.models) > 1 and content.data[:1] == b"{" and content.fields is None:
        raise Refusal(400, "The request's body is not valid JSON. Check its quoting.")
    model = named(fleet, name)
    wanted = _KINDS.get(request.route) if request.method == "POST" else None
    if wanted and wanted is not model.spec.kind:
        noun, route = _ROUTES[model.spec.kind]
        others = [name for name, other in fleet.models.items() if other.spec.kind is wanted]
        advice = f", or name one of: {', '.join(others)}" if others else ""
        raise Refusal(
            400,
            f"{model.spec.name} is {noun}, and this route needs {_ROUTES[wanted][0]}. "
            f"Use {route}{advice}.",
        )
    return model


def _has_only_the_pins_routes(fleet: Fleet) -> bool:
    specs = (model.spec.replicas[0] for model in fleet.models.values())
    return all(spec.binary.manifest and not spec.options.path for spec in specs)


def named(fleet: Fleet, name: object) -> Model:
    if model := fleet.find(str(name) if name else None):
        return model
    raise no_such_model(name, {key: one.spec.policy.aliases for key, one in fleet.models.items()})


def no_such_model(name: object, aliases: Mapping[str, Sequence[str]]) -> Refusal:
    known = ", ".join(
        f"{key} ({', '.join(more)})" if more else key for key, more in aliases.items()
    )
    if name:
        return Refusal(404, f"There is no model {str(name)[:200]!r}. Choose from: {known}.")
    return Refusal(400, f'No model is named. Set "model", or add ?model=, to one of: {known}.')


def hint_for(request: Request, content: Content) -> Hint:
    if request.route == "/stream":
        conversation = (request.parameter("conv_id") or "").encode()
        return Hint((hash(conversation),), binding=True)
    if request.route.startswith("/slots"):  # so that a slot's number always means the same slot
        return Hint((hash("slots"),), binding=True)
    marks = [hash(request.conversation)] if request.conversation else []
    if request.route in routes.GENERATING and content.fields:
        setting, opening = _beginning(content.fields)
        lengths = [length for length in PREFIX_LENGTHS if length <= len(opening)] or [len(opening)]
        marks += [hash((setting, opening[:length])) for length in lengths]
    return Hint(tuple(marks))


def _beginning(fields: dict[str, Any]) -> tuple[int, str]:
    """A digest of a conversation's setting, and its first words, which all its turns repeat.

    The system prompt alone is no mark: it would send every conversation to one replica.
    """
    setting = [fields.get(key) for key in ("system", "instructions")]
    opening = next((fields[key] for key in ("messages", "input", "prompt") if key in fields), "")
    for message in opening if isinstance(opening, list) else ():
        if not isinstance(message, dict):
            break
        if message.get("role") == "user":
            opening = message.get("content")
            break
        setting.append(message)
    return hash(json.dumps(setting)), opening if isinstance(opening, str) else json.dumps(opening)
