"""OpenAI's Chat Completions API, and the routes that go with it."""

import re
from collections.abc import Iterator

from llamasup.proxy.dialects.base import ChunkFormat, Dialect, Json, Route
from llamasup.spec.kinds import Kind

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    502: "server_error",
    503: "unavailable_error",
}


def error(status: int, message: str) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"code": status, "message": message, "type": kind}}


def _lane(event: Json) -> object:
    return event["choices"][0].get("index") if event.get("choices") else "usage"


def _substance(event: Json) -> object:
    said = [event.get("error")]
    for choice in event.get("choices") or ():
        delta = dict(choice.get("delta") or {})
        delta["tool_calls"] = [call | {"id": None} for call in delta.get("tool_calls") or ()]
        said += [delta, choice.get("text"), choice.get("finish_reason")]
    return said


def _ids(event: Json) -> Iterator[tuple[object, Json, str]]:
    yield from ((key, event, key) for key in ("id", "created") if key in event)
    for choice in event.get("choices") or ():
        for call in choice.get("delta", {}).get("tool_calls") or ():
            if call.get("id"):
                yield (choice.get("index"), call.get("index")), call, "id"


DIALECT = Dialect(
    routes=(
        Route("/v1/chat/completions", Kind.CHAT, is_pure=True, texts=("messages",)),
        Route("/v1/completions", Kind.CHAT, is_pure=True, takes_prompts=True, texts=("prompt",)),
        Route("/v1/embeddings", Kind.EMBEDDING, is_pure=True, texts=("input", "content")),
        Route("/v1/chat/completions/input_tokens", is_pure=True),
        Route("/v1/chat/completions/control"),
        Route("/v1/audio/transcriptions", is_pure=True),
        Route("/v1/audio/speech", is_pure=True),
    ),
    error=error,
    ending=re.compile(rb"^data: \[DONE\]", re.MULTILINE),
    chunks=ChunkFormat(_lane, _substance, _ids),
)
