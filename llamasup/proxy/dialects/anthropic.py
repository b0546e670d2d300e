"""Anthropic's Messages API."""

import re
from collections.abc import Iterator

from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import ChunkFormat, Dialect, Json, Route, Unsupported

_ERROR_TYPES = openai.ERROR_TYPES | {413: "request_too_large", 502: "api_error", 503: "api_error"}


def _error(status: int, message: str, details: Json) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message} | details}


def _substance(event: Json) -> object:
    block = event.get("content_block") or {}
    return [*map(event.get, ("type", "index", "delta", "error")), block | {"id": None}]


def _ids(event: Json) -> Iterator[tuple[Json, str]]:
    holders = (event.get(key) or {} for key in ("message", "content_block"))
    return ((holder, "id") for holder in holders if holder.get("id"))


_UNSUPPORTED = (
    Unsupported("container", "No code is run here. Offer a tool of your own."),
    Unsupported("mcp_servers", "Connect to them in your client, and offer their tools."),
    Unsupported("context_management", "Nothing is cleared from the prompt.", is_refused=False),
)

DIALECT = Dialect(
    routes=(
        Route(
            "/v1/messages",
            Kind.CHAT,
            is_pure=True,
            texts=("system", "messages"),
            unsupported=_UNSUPPORTED,
            foreign_tool=lambda tool: tool.get("type") not in (None, "custom"),
            system="system",
        ),
        Route("/v1/messages/count_tokens", is_pure=True, system="system"),
    ),
    error=_error,
    ending=re.compile(rb"^event: message_stop$", re.MULTILINE),
    chunks=ChunkFormat(_substance, _ids),
    ping=b'event: ping\ndata: {"type": "ping"}\n\n',
    has_extra_params=True,
    plain_fields=(
        *("max_tokens", "temperature", "top_p", "top_k", "id_slot"),
        *("chat_template_kwargs", "thinking", "output_config"),
    ),
    error_event=b"event: error\ndata: %b\n\n",
)
