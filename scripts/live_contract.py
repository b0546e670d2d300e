"""The reply keys and metric names that a binary really gives, on the tiny model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import llamasup
from llamasup.options.model import Options

REPLY_SECONDS = 60
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "temperature": 0}
_TEXT = {"prompt": "Hello", "max_tokens": 2, "temperature": 0}
_GENERATING = {
    "/completion": _TEXT | {"n_probs": 1},
    "/v1/completions": _TEXT,
    "/v1/chat/completions": _CHAT | {"logprobs": True},
}
# A label, the path, and the body of a POST.
_REQUESTS: list[tuple[str, str, object]] = [
    *((path, path, body) for path, body in _GENERATING.items()),
    *((f"{path} stream", path, body | {"stream": True}) for path, body in _GENERATING.items()),
    ("/tokenize", "/tokenize", {"content": "a", "with_pieces": True}),
    ("/apply-template", "/apply-template", _CHAT),
    ("/completion too long", "/completion", {"prompt": "a" * 1000}),
    *((path, path, None) for path in ("/props", "/slots", "/v1/models")),
]
_EMBEDDING_REQUESTS: list[tuple[str, str, object]] = [
    (path, path, {"input": "a"}) for path in ("/embeddings", "/v1/embeddings")
]


async def live_contract(binary: Path, model: Path) -> set[str]:
    """Lines such as `/props: total_slots` and `/metrics: llamacpp:n_decode_total`."""
    base = Options(
        model=model, port=0, ctx_size=256, parallel=1, n_gpu_layers=0, metrics=True, slots=True
    )
    embedding = base.replace(embedding=True, pooling="mean")
    found: set[str] = set()
    for options, requests in ((base, _REQUESTS), (embedding, _EMBEDDING_REQUESTS)):
        async with llamasup.serve(options, server=binary) as server:
            for label, path, body in requests:
                found |= {f"{label}: {key}" for key in await _reply_keys(server.client, path, body)}
            names = {sample.name for sample in await server.client.metrics()}
            found |= {f"/metrics: {name}" for name in names if name.startswith("llamacpp:")}
    return found


async def _reply_keys(client: llamasup.Client, path: str, body: object) -> list[str]:
    try:
        response = await client.request(
            "POST" if body else "GET", path, json=body, timeout=REPLY_SECONDS
        )
    except llamasup.RequestError as error:
        return [f"status {error.status}", *_paths(error.body, "")]
    texts = re.findall(r"^(?:data: )?([{[].*[}\]])$", response.text, re.MULTILINE)
    documents = [json.loads(text) for text in texts if text != "[DONE]"]
    return [
        f"status {response.status_code}",
        *(key for one in documents for key in _paths(one, "")),
    ]


def _paths(value: object, prefix: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.{key}".removeprefix(".")
            yield path
            yield from _paths(item, path)
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{prefix}[]")
