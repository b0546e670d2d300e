"""OpenAI's Chat Completions API, and the routes that go with it."""

import re
from collections.abc import Iterator

from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects.base import ChunkFormat, Dialect, Json, Role, Route, Unsupported

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
    503: "unavailable_error",
}


def error(status: int, message: str, details: Json) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"code": status, "message": message, "type": kind} | details}


def is_foreign_tool(tool: Json) -> bool:
    return bool(tool.get("type") != "function")


def _lane(event: Json) -> object:
    return event["choices"][0].get("index") if event.get("choices") else "usage"


def _substance(event: Json) -> object:
    said = [event.get("error")]
    for choice in event.get("choices") or ():
        delta = dict(choice.get("delta") or {})
        delta["tool_calls"] = [call | {"id": None} for call in delta.get("tool_calls") or ()]
        said += [delta, choice.get("text"), choice.get("finish_reason")]
    return said


def _ids(event: Json) -> Iterator[tuple[Json, str]]:
    deltas = (choice.get("delta") or {} for choice in event.get("choices") or ())
    calls = (call for delta in deltas for call in delta.get("tool_calls") or ())
    return ((holder, "id") for holder in (event, *calls) if holder.get("id"))


_USE_TOOLS = 'Use "tools" and "tool_choice".'
_ONLY_TEXT = "Answers are text; /v1/audio/speech makes speech."
MODERATION = Unsupported("moderation", "Nothing is moderated, so leave it out.")
_CHAT_UNSUPPORTED = (
    Unsupported("functions", _USE_TOOLS),
    Unsupported("function_call", _USE_TOOLS, is_asked_by=lambda value: value not in (None, "none")),
    Unsupported("audio", _ONLY_TEXT),
    Unsupported(
        "modalities", _ONLY_TEXT, is_asked_by=lambda value: value not in (None, [], ["text"])
    ),
    Unsupported(
        "web_search_options",
        "Offer a search tool of your own.",
        is_asked_by=lambda value: value is not None,
    ),
    MODERATION,
    Unsupported("verbosity", "Ask for it in the prompt.", is_refused=False),
    Unsupported("store", "Nothing is stored.", is_refused=False),
)
_TEXT_UNSUPPORTED = (
    Unsupported("suffix", "Use /infill to fill in the middle."),
    Unsupported("echo", "Put the prompt before the answer yourself."),
    Unsupported(
        "best_of", 'Use "n", and choose.', is_asked_by=lambda value: value not in (None, 1)
    ),
)

DIALECT = Dialect(
    routes=(
        Route(
            "/v1/chat/completions",
            Kind.CHAT,
            is_pure=True,
            texts=("messages",),
            unsupported=_CHAT_UNSUPPORTED,
            foreign_tool=is_foreign_tool,
            system="messages",
        ),
        Route(
            "/v1/completions",
            Kind.CHAT,
            is_pure=True,
            takes_prompts=True,
            texts=("prompt",),
            unsupported=_TEXT_UNSUPPORTED,
        ),
        Route("/v1/embeddings", Kind.EMBEDDING, is_pure=True, texts=("input", "content")),
        Route("/v1/chat/completions/input_tokens", is_pure=True, system="messages"),
        Route("/v1/chat/completions/control", role=Role.CONTROL),
        Route("/v1/audio/transcriptions", is_pure=True, uses_a_slot=True),
        Route("/v1/audio/speech", is_pure=True, uses_a_slot=True),
        Route("/v1/realtime"),
    ),
    error=error,
    ending=re.compile(rb"^data: \[DONE\]", re.MULTILINE),
    chunks=ChunkFormat(_substance, _ids, _lane),
)
