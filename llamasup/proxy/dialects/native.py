"""llama-server's own API."""

import re

from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import openai
from llamasup.proxy.dialects.base import ChunkFormat, Dialect, Role, Route

DIALECT = Dialect(
    routes=(
        Route("/completion", Kind.CHAT, is_pure=True, takes_prompts=True, texts=("prompt",)),
        Route("/completions", Kind.CHAT, is_pure=True, takes_prompts=True, texts=("prompt",)),
        Route("/infill", Kind.CHAT, is_pure=True, takes_prompts=True),
        Route("/embedding", Kind.EMBEDDING, is_pure=True, texts=("input", "content")),
        Route("/embeddings", Kind.EMBEDDING, is_pure=True, texts=("input", "content")),
        Route("/rerank", Kind.RERANK, is_pure=True, texts=("documents", "texts", "query")),
        Route("/reranking", Kind.RERANK, is_pure=True, texts=("documents", "texts", "query")),
        Route("/tokenize", is_pure=True),
        Route("/detokenize", is_pure=True),
        Route("/apply-template", is_pure=True, system="messages"),
        Route("/tts", is_pure=True, uses_a_slot=True),
        Route("/v1/systemone", is_pure=True, uses_a_slot=True),
        Route("/v1/streams/lookup", is_pure=True, role=Role.LOOKUP),
        Route("/v1/stream", role=Role.RESUME),
        Route("/lora-adapters", is_pure=True, role=Role.ADAPTERS, is_for_admins=True),
        Route("/slots", role=Role.SLOTS, is_for_admins=True),
        Route("/slots/*", role=Role.SLOT_ACTION, is_for_admins=True),
        Route("/models/sse", role=Role.FEED),
        Route("/props", is_posted_by_admins=True),
        Route("/tools", is_for_admins=True),
        Route("/cors-proxy", role=Role.FETCH, is_for_admins=True),
    ),
    error=openai.error,
    ending=re.compile(rb'"stop":true'),
    chunks=ChunkFormat(
        substance=lambda event: [event.get(key) for key in ("content", "tokens", "stop", "error")],
        ids=lambda event: iter(()),
        lane=lambda event: event.get("index"),
    ),
)
