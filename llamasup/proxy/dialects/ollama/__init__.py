"""Ollama's API. No worker speaks it, so each request is translated, and its answer back."""

import dataclasses

from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import Route
from llamasup.proxy.dialects.ollama import requests

PREFIX = "/api/"

DIALECT = dataclasses.replace(
    openai.DIALECT,
    routes=(
        Route("/api/chat", is_pure=True, translate=requests.chat),
        Route("/api/generate", is_pure=True, translate=requests.generate),
        Route("/api/embed", is_pure=True, translate=requests.embed),
        Route("/api/embeddings", is_pure=True, translate=requests.embeddings),
        # llamasup answers all others itself.
        Route("/api/*"),
        Route("/api/blobs/*"),
        Route("/api/experimental/*"),
    ),
    error=lambda status, message, details: {"error": message},
    error_event=b"%b\n",
    stream_type=b"application/x-ndjson",
    separator=b"\n",
)
