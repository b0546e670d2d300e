"""The few fields of a request's body that the proxy needs, read without building the rest."""

import asyncio
import codecs
import contextlib
import math
from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic_core import from_json

BEGINNING_BYTES = 1 << 20  # Parsing more of one value could take tens of milliseconds.
_NULL = msgspec.Raw(b"null")


class Fields(msgspec.Struct, frozen=True):
    """Values are left unchecked, as it is for the worker to say what is wrong with them."""

    model: Any = None
    stream: Any = None
    seed: Any = None
    id_slot: Any = None
    n: Any = None
    n_cmpl: Any = None
    sse_ping_interval: Any = None
    extra_params: Any = None
    resume_tokens: Any = None
    truncate: Any = None
    tool_choice: Any = None
    response_format: Any = None
    json_schema: Any = None
    output_config: Any = None
    id: Any = None
    conversation_ids: Any = None
    # Some dialect lists each of these as unsupported.
    audio: Any = None
    background: Any = None
    best_of: Any = None
    container: Any = None
    context_management: Any = None
    conversation: Any = None
    echo: Any = None
    function_call: Any = None
    functions: Any = None
    include: Any = None
    mcp_servers: Any = None
    modalities: Any = None
    moderation: Any = None
    store: Any = None
    suffix: Any = None
    text: Any = None
    top_logprobs: Any = None
    truncation: Any = None
    verbosity: Any = None
    web_search_options: Any = None
    # These may be large, and are parsed only on demand.
    prompt: msgspec.Raw = _NULL
    input: msgspec.Raw = _NULL
    messages: msgspec.Raw = _NULL
    system: msgspec.Raw = _NULL
    instructions: msgspec.Raw = _NULL
    tools: msgspec.Raw = _NULL
    content: msgspec.Raw = _NULL
    documents: msgspec.Raw = _NULL
    texts: msgspec.Raw = _NULL

    @property
    def prompts(self) -> int:
        return _count(self.prompt)

    @property
    def inputs(self) -> int:
        """Count what is to be embedded or ranked."""
        return max(map(_count, (self.input, self.content, self.documents, self.texts)))


NO_FIELDS = Fields()  # those of a body that is neither a JSON object nor a form
_DECODER = msgspec.json.Decoder(Fields)


async def read_fields(body: bytes, content_type: bytes) -> Fields:
    if content_type[:10].lower() == b"multipart/":
        return Fields(model=await asyncio.to_thread(_model_of_form, body, content_type))
    try:
        return _DECODER.decode(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):
        return NO_FIELDS


def beginning(value: msgspec.Raw) -> Any:
    """Parse a value as far as its first `BEGINNING_BYTES`."""
    with contextlib.suppress(ValueError):
        start = bytes(memoryview(value)[:BEGINNING_BYTES])
        return from_json(start, allow_partial="trailing-strings")
    return None


def with_fields(body: bytes, fields: Mapping[str, object]) -> list[bytes]:
    """Add fields to a JSON object that has some. Of two equal keys, llama-server takes the last."""
    return [body.rstrip()[:-1], b"," + msgspec.json.encode(fields)[1:]] if fields else [body]


def _count(value: msgspec.Raw) -> int:
    """A list of tokens is one. A list that is too long to look through is at least two."""
    if memoryview(value)[0] != ord("["):
        return 1
    count = sum(not isinstance(part, int) for part in beginning(value) or ())
    return max(count, 2 if len(value) > BEGINNING_BYTES else 1)


def _model_of_form(body: bytes, content_type: bytes) -> str | None:
    from python_multipart import create_form_parser  # Few requests need it, and it slows a start.

    names = []

    def on_field(field: Any) -> None:
        if field.field_name == b"model":
            names.append((field.value or b"").decode(errors="replace"))

    with contextlib.suppress(ValueError):
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
        create_form_parser({"Content-Type": content_type}, on_field, None, in_memory).write(body)
    return names[0] if names else None
