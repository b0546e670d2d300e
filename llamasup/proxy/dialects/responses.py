"""OpenAI's Responses API."""

import re
from collections.abc import Iterator

from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import ChunkFormat, Dialect, Json, Route, Unsupported


def _substance(event: Json) -> object:
    item = event.get("item") or {}
    return [*map(event.get, ("type", "output_index", "delta", "text", "error")), item.get("name")]


def _ids(event: Json) -> Iterator[tuple[Json, str]]:
    response = event.get("response") or {}
    for holder in (event, response, event.get("item") or {}, *(response.get("output") or ())):
        yield from ((holder, key) for key in ("id", "item_id", "call_id") if holder.get(key))


_NOTHING_IS_STORED = 'Nothing is stored, so send the whole conversation in "input".'
_LOGPROBS = "message.output_text.logprobs"
_USE_CHAT = "Use /v1/chat/completions for probabilities."
_UNSUPPORTED = (
    Unsupported("background", 'Use "stream" for a long answer.'),
    Unsupported("conversation", _NOTHING_IS_STORED),
    Unsupported(
        "prompt", _NOTHING_IS_STORED, is_asked_by=lambda raw: memoryview(raw)[0] == ord("{")
    ),
    openai.MODERATION,
    Unsupported("top_logprobs", _USE_CHAT),
    Unsupported(
        "include",
        _USE_CHAT,
        is_refused=False,
        is_asked_by=lambda value: isinstance(value, list) and _LOGPROBS in value,
        part=".logprobs",
    ),
    Unsupported("context_management", "Nothing is compacted.", is_refused=False),
    Unsupported("store", "Nothing is stored.", is_refused=False),
    Unsupported(
        "text",
        "Ask for it in the prompt.",
        is_refused=False,
        is_asked_by=lambda value: isinstance(value, dict) and value.get("verbosity"),
        part=".verbosity",
    ),
    Unsupported(
        "truncation",
        "A prompt that is too long is refused.",
        is_refused=False,
        is_asked_by=lambda value: value == "auto",
    ),
)

DIALECT = Dialect(
    routes=(
        Route(
            "/v1/responses",
            Kind.CHAT,
            is_pure=True,
            texts=("instructions", "input"),
            unsupported=_UNSUPPORTED,
            foreign_tool=openai.is_foreign_tool,
            system="instructions",
        ),
        Route("/v1/responses/input_tokens", is_pure=True, system="instructions"),
    ),
    error=openai.error,
    ending=re.compile(rb"^event: response\.(completed|incomplete|failed)$", re.MULTILINE),
    chunks=ChunkFormat(_substance, _ids),
    has_extra_params=True,
)
