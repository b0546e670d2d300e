"""OpenAI's Responses API."""

import re

from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import Dialect, Route
from llamasup.spec.kinds import Kind

DIALECT = Dialect(
    routes=(
        Route("/v1/responses", Kind.CHAT, is_pure=True, texts=("instructions", "input")),
        Route("/v1/responses/input_tokens", is_pure=True),
    ),
    error=openai.error,
    ending=re.compile(rb"^event: response\.(completed|incomplete|failed)$", re.MULTILINE),
)
