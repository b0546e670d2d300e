"""Anthropic's Messages API."""

import re

from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import Dialect, Json, Route
from llamasup.spec.kinds import Kind

_ERROR_TYPES = openai.ERROR_TYPES | {413: "request_too_large", 502: "api_error", 503: "api_error"}


def _error(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


DIALECT = Dialect(
    routes=(
        Route("/v1/messages", Kind.CHAT, is_pure=True, texts=("system", "messages")),
        Route("/v1/messages/count_tokens", is_pure=True),
    ),
    error=_error,
    ending=re.compile(rb"^event: message_stop$", re.MULTILINE),
    error_event=b"event: error\ndata: %b\n\n",
)
