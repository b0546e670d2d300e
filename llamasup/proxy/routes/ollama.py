"""The routes of Ollama's API that need no worker: they list and describe the models."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from llamasup.conversation.decoding import Json, read
from llamasup.errors import InputError
from llamasup.models.vocabulary import can_infill
from llamasup.placement import CPU
from llamasup.plan.keys import Key
from llamasup.plan.kinds import Kind
from llamasup.proxy.backend.interface import Handler
from llamasup.proxy.http.response import HTTPError, ResponseWriter
from llamasup.proxy.request import Request
from llamasup.proxy.routes.refusals import PULL, REMOVE, not_over_http
from llamasup.proxy.routes.table import OLLAMA_PREFIX
from llamasup.proxy.routing import LATEST, Catalog, ModelInfo
from llamasup.proxy.traffic import Traffic
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.state import Model
from llamasup.system.tasks import ask_in_thread

VERSION = "0.24.0"  # Clients choose features by it. This is the release that we test with.
NEVER_SECONDS = 100 * 365 * 86400  # Ollama's CLI shows so late an expiry as "Forever".
_NEW_NAME = "To give one another name or other defaults, add a preset to llamasup.toml."
_NOT_OVER_HTTP = {
    **dict.fromkeys(("create", "copy", "blobs"), _NEW_NAME),
    "delete": REMOVE,
    "push": "Upload its file with another tool.",
}


class _Naming(msgspec.Struct):
    model: str | None = None
    name: str | None = None  # the older spelling


class OllamaRoutes:
    def __init__(
        self, fleet: Fleet, traffic: Traffic, catalog_for: Callable[[Key], Catalog]
    ) -> None:
        self._fleet = fleet
        self._traffic = traffic
        self._catalog_for = catalog_for
        self._handlers: dict[str, Handler] = {
            "version": _version,
            "tags": self._tags,
            "ps": self._ps,
            "show": self._show,
            "pull": self._pull,
        }

    def handler(self, request: Request) -> Handler | None:
        if request.route.is_translated or not request.route.path.startswith(OLLAMA_PREFIX):
            return None
        return self._handlers.get(_verb(request), _unknown)

    async def _tags(self, request: Request, writer: ResponseWriter) -> None:
        await writer.json({"models": [*map(self._entry, self._catalog_for(request.key).models)]})

    async def _ps(self, request: Request, writer: ResponseWriter) -> None:
        first_names: dict[str, ModelInfo] = {}
        for info in self._catalog_for(request.key).models:
            first_names.setdefault(info.served_by, info)
        loaded = (one for one in first_names.values() if self._model(one).is_serving)
        await writer.json({"models": [self._entry(one) | self._use(one) for one in loaded]})

    async def _show(self, request: Request, writer: ResponseWriter) -> None:
        info = self._catalog_for(request.key).named(await self._name_in(request))
        model, entry = self._model(info), self._entry(info)
        spec, context = model.spec.replicas[0], self._context(info)
        capabilities = entry["capabilities"]
        with contextlib.suppress(InputError, OSError):
            if model.spec.kind is Kind.CHAT and await ask_in_thread(can_infill, spec.model):
                capabilities.append("insert")
        facts = {
            name: value
            for name, value in spec.header.metadata.items()
            if not name.startswith("tokenizer.chat_template") and _is_json(value)
        }
        facts["general.parameter_count"] = spec.card.parameters
        facts[f"{spec.header.architecture}.context_length"] = context
        defaults = {"num_ctx": context, **(info.preset.defaults if info.preset else {})}
        answer = {
            **{key: entry[key] for key in ("details", "modified_at", "capabilities")},
            "model_info": facts,
            "parameters": "\n".join(f"{key} {json.dumps(one)}" for key, one in defaults.items()),
            # Clients read it as a Go template, and look in it for what the model can do.
            "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in capabilities),
            "system": (info.preset and info.preset.system) or "",
        }
        await writer.json(answer)

    async def _pull(self, request: Request, writer: ResponseWriter) -> None:
        """Some clients pull each model before they use it."""
        catalog = self._catalog_for(request.key)
        if not catalog.has(await self._name_in(request)):
            # `ollama run` also comes here with a mistyped name.
            served = ", ".join(one.name for one in catalog.models)
            raise not_over_http(f"{PULL} These are served: {served}.")
        await writer.whole(200, b'{"status":"success"}\n')

    async def _name_in(self, request: Request) -> str:
        async with self._traffic.with_body(request):
            naming = read(request.fields, _Naming)
        return naming.model or naming.name or ""

    def _model(self, info: ModelInfo) -> Model:
        return self._fleet.models[info.served_by]

    def _context(self, info: ModelInfo) -> int:
        return self._fleet.state.placement_of(self._model(info)).context

    def _entry(self, info: ModelInfo) -> Json:
        model = self._model(info).spec
        spec, name = model.replicas[0], info.name + LATEST * (":" not in info.name)
        card, family, stamps = spec.card, spec.header.architecture, spec.weights.values()
        abilities = {
            "completion": model.kind is Kind.CHAT,
            "embedding": model.kind is Kind.EMBEDDING,
            "tools": model.kind is Kind.CHAT and card.has_tools,
            "thinking": model.kind is Kind.CHAT and card.can_think,
            "vision": "image" in card.inputs,
        }
        return {
            "name": name,
            "model": name,
            "modified_at": _iso(max((one.modified_ns for one in stamps if one), default=0) / 1e9),
            "size": card.size,
            # Hashing the weights would take minutes, and clients only compare these.
            "digest": hashlib.sha256(repr([name, *stamps]).encode()).hexdigest(),
            "details": {
                "parent_model": "",
                "format": "gguf",
                "family": family,
                "families": [family],
                "parameter_size": _rounded(card.parameters),
                "quantization_level": card.quantization,
            },
            "capabilities": [ability for ability, has_it in abilities.items() if has_it],
        }

    def _use(self, info: ModelInfo) -> Json:
        model = self._model(info)
        placement, policy = self._fleet.state.placement_of(model), model.spec.policy
        size = sum(placement.memory.values())
        # Clients show size_vram over size as the share on the GPU. Some host memory is always in
        # use, so the share of the layers is the one that means what they say.
        layers = sum(placement.layers.values())
        on_gpus = layers - placement.layers.get(CPU, 0)
        idle = 0 if model.queue.tickets else self._fleet.now() - model.last_used
        expires = policy.idle_unload and not policy.pinned
        left = max(policy.idle_unload - idle, 0) if expires else NEVER_SECONDS
        return {
            "size": size,
            "size_vram": size * on_gpus // max(layers, 1),
            "expires_at": _iso(time.time() + min(left, NEVER_SECONDS)),
            "context_length": placement.context,
        }


async def _version(_: Request, writer: ResponseWriter) -> None:
    await writer.json({"version": VERSION})


async def _unknown(request: Request, _: ResponseWriter) -> None:
    if advice := _NOT_OVER_HTTP.get(_verb(request)):
        raise not_over_http(advice)
    raise HTTPError(404, f"There is no route {request.path[:200]}. Check its spelling.")


def _verb(request: Request) -> str:
    return request.path.partition(OLLAMA_PREFIX)[2].partition("/")[0]


def _is_json(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else not isinstance(value, tuple)


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def _rounded(count: int) -> str:
    size, letter = (1e9, "B") if count >= 1e9 else (1e6, "M") if count >= 1e6 else (1e3, "K")
    return f"{count / size:.1f}{letter}"
