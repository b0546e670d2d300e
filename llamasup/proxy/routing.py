"""Which model a request is for, and the hints by which it finds the replica with its cache."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from llamasup.plan.config.presets import Preset
from llamasup.plan.keys import Key
from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import UNKNOWN, USUAL_PATHS
from llamasup.proxy.dialects.base import Role
from llamasup.proxy.fields import NO_FIELDS, Fields, beginning
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.request import Request
from llamasup.supervisor.queue.affinity import Hint

PREFIX_LENGTHS = (4096, 1024, 256, 64)  # in characters; a shorter prefix is cheap to read again
LATEST = ":latest"
_NOUNS = {
    Kind.CHAT: "a chat model",
    Kind.EMBEDDING: "an embedding model",
    Kind.RERANK: "a rerank model",
}


@dataclass(frozen=True)
class ModelInfo:
    name: str
    aliases: Sequence[str]
    replay: bool
    seed: int | None  # the one that its options set
    ping_seconds: int | None = None  # its --sse-ping-interval
    kind: Kind | None = None  # None where only its workers know
    has_other_routes: bool = True  # than those that our dialects list
    catch_all: bool = False
    is_pinned: bool = False
    can_think: bool = True  # or it is not known
    preset: Preset | None = None  # if this is a preset's name for the model

    @property
    def served_by(self) -> str:
        return self.preset.model if self.preset else self.name


def with_presets(models: Sequence[ModelInfo], presets: Sequence[Preset]) -> list[ModelInfo]:
    by_name = {model.name: model for model in models}
    return [
        *models,
        *(
            dataclasses.replace(by_name[one.model], name=one.name, aliases=(), preset=one)
            for one in presets
        ),
    ]


class Catalog:
    def __init__(self, models: Sequence[ModelInfo], withheld: Sequence[ModelInfo] = ()) -> None:
        self.models = models
        self._withheld = {name for one in withheld for name in (one.name, *one.aliases)}
        self._views: dict[frozenset[str], Catalog] = {}
        plain = [one for one in models if not one.preset] or models
        self._only = plain[0] if len(plain) == 1 else None
        names = {name: one for one in models for name in (one.name, *one.aliases)}
        # Ollama's clients add this tag to a name or drop it, and on every route.
        untagged = {name.removesuffix(LATEST): one for name, one in names.items()}
        self._by_name = {name + LATEST: one for name, one in untagged.items()} | untagged | names
        self._catch_all = next((one for one in models if one.catch_all), None)

    def seen_by(self, key: Key) -> "Catalog":
        if (names := key.models) is None:
            return self
        if names not in self._views:
            own = [one for one in self.models if one.name in names]
            self._views[names] = Catalog(own, [one for one in self.models if one not in own])
        return self._views[names]

    def has(self, name: str) -> bool:
        return name in self._by_name

    def find(self, name: object) -> ModelInfo | None:
        if not name and self._only:
            return self._only
        return self._catch_all or self._by_name.get(str(name) if name else "")

    def named(self, name: object) -> ModelInfo:
        if model := self.find(name):
            return model
        known = ", ".join(
            f"{one.name} ({', '.join(one.aliases)})" if one.aliases else one.name
            for one in self.models
        )
        if {str(name), str(name).removesuffix(LATEST)} & self._withheld:
            raise HTTPError(403, f"This key may not use {name}. Choose from: {known}.")
        if name:
            raise HTTPError(404, f"There is no model {str(name)[:200]!r}. Choose from: {known}.")
        raise HTTPError(400, f'No model is named. Set "model", or add ?model=, to one of: {known}.')

    def route(self, request: Request) -> ModelInfo:
        """Choose a request's model, or refuse it before anything is loaded for it in vain."""
        model = self._catch_all or self._asked_for(request)
        if request.kind and model.kind and request.kind is not model.kind:
            others = [one.name for one in self.models if one.kind is request.kind]
            advice = f", or name one of: {', '.join(others)}" if others else ""
            raise HTTPError(
                400,
                f"{model.name} is {_NOUNS[model.kind]}, and this route needs "
                f"{_NOUNS[request.kind]}. Use {USUAL_PATHS[model.kind]}{advice}.",
            )
        return model

    def _asked_for(self, request: Request) -> ModelInfo:
        if request.route is UNKNOWN and not any(one.has_other_routes for one in self.models):
            raise HTTPError(404, f"There is no route {request.path[:200]}. Check its spelling.")
        name = request.model_name or self._in_a_streams_id(request)
        is_malformed = request.body[:1] == b"{" and request.fields is NO_FIELDS
        if is_malformed and not self.find(name) and not name:
            raise HTTPError(400, "The request's body is not valid JSON. Check its quoting.")
        return self.named(name)

    def _in_a_streams_id(self, request: Request) -> str | None:
        """Upstream's chat page reads and ends a stream by "ID::MODEL" alone."""
        return next(filter(self.has, (one.partition("::")[2] for one in request.stream_ids)), None)


def hint_for(request: Request) -> Hint:
    if request.route.role is Role.RESUME:
        conversation = (request.parameter("conv_id") or "").encode()
        return Hint((hash(conversation),), binding=True)
    if request.route.role in (Role.SLOTS, Role.SLOT_ACTION):
        return Hint((hash("slots"),), binding=True)  # A slot's number must always mean one slot.
    marks = [hash(request.conversation)] if request.conversation else []
    if request.kind is Kind.CHAT:
        setting, opening = _opening(request.fields)
        lengths = [length for length in PREFIX_LENGTHS if length <= len(opening)] or [len(opening)]
        marks += [hash((setting, opening[:length])) for length in lengths]
    return Hint(tuple(marks))


def _opening(fields: Fields) -> tuple[int, str]:
    """Return a digest of a conversation's setting, and its first words. All its turns repeat both.

    The system prompt alone is no mark, as it would send every conversation to one replica.
    """
    setting = [beginning(fields.system), beginning(fields.instructions)]
    opening = beginning(fields.messages) or beginning(fields.input) or beginning(fields.prompt)
    for message in opening if isinstance(opening, list) else ():
        if not isinstance(message, dict):
            break
        if message.get("role") == "user":
            opening = message.get("content")
            break
        setting.append(message)
    return hash(json.dumps(setting)), opening if isinstance(opening, str) else json.dumps(opening)
