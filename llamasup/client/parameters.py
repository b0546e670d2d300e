"""What a request may hold. The server ignores a name that it does not know, so we do not."""

import base64
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from llamasup.client.replies import Message
from llamasup.errors import InputError

Messages = Sequence[Mapping[str, Any] | Message]

# What other libraries, or the command line, call these.
_OTHER_NAMES = {
    "temp": "temperature",
    "max_new_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "stop_sequences": "stop",
}
_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"BM": "bmp"}


class Sampling(TypedDict, total=False):
    """Each by llama-server's name. One that is left out has the server's default."""

    model: str | None
    extra: Mapping[str, Any]
    """Sent as it is, unchecked."""

    max_tokens: int | None
    max_completion_tokens: int
    n_predict: int
    t_max_predict_ms: int
    stop: str | Sequence[str]
    ignore_eos: bool
    n_indent: int

    seed: int | None
    temperature: float | None
    dynatemp_range: float
    dynatemp_exponent: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    top_n_sigma: float
    xtc_probability: float
    xtc_threshold: float
    repeat_last_n: int
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    adaptive_target: float
    adaptive_decay: float
    min_keep: int
    samplers: Sequence[str]
    backend_sampling: bool
    logit_bias: Mapping[int, float] | Mapping[str, float] | Sequence[Sequence[int | str | float]]

    grammar: str
    json_schema: Mapping[str, Any]
    n_probs: int
    post_sampling_probs: bool
    lora: Sequence[Mapping[str, float]]

    id_slot: int
    cache_prompt: bool
    n_cache_reuse: int
    n_keep: int
    n_discard: int
    timings_per_token: bool
    return_progress: bool
    sse_ping_interval: int


class CompletionParameters(Sampling, total=False):
    return_tokens: bool


class Templating(TypedDict, total=False):
    """What shapes a chat's prompt."""

    model: str | None
    extra: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: Literal["auto", "required", "none"]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: str
    add_generation_prompt: bool
    continue_final_message: bool | str


class ChatParameters(Sampling, Templating, total=False):
    n: int
    logprobs: bool
    top_logprobs: int
    response_format: Mapping[str, Any]
    reasoning_format: str
    reasoning_budget_tokens: int
    reasoning_budget_message: str


def checked(given: Mapping[str, Any], allowed: type[Any]) -> dict[str, Any]:
    """As fields of the request's body."""
    known = allowed.__optional_keys__
    if faults := [_unknown(name, known) for name in given if name not in known]:
        raise InputError(*faults)
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(fields.get("stop"), str):  # /completion ignores a single one
        fields["stop"] = [fields["stop"]]
    if fields.get("tool_choice", "auto") not in ("auto", "required", "none"):
        raise InputError(
            'tool_choice must be "auto", "required" or "none": the server ignores a named tool. '
            'To force one, offer only that tool, with "required".'
        )
    extra = fields.pop("extra", {})
    return {**fields, **extra}


def as_json(messages: Messages) -> list[Mapping[str, Any]]:
    if isinstance(messages, str | Mapping):
        raise InputError('messages must be a list, such as [{"role": "user", "content": "Hi"}].')
    return [
        one.model_dump(exclude_none=True) if isinstance(one, Message) else one for one in messages
    ]


def image(source: bytes | str | os.PathLike[str]) -> dict[str, Any]:
    """A part of a message's content, from a picture's bytes or its file."""
    try:
        data = (
            source if isinstance(source, bytes) else Path(os.path.expanduser(source)).read_bytes()
        )
    except OSError as error:
        raise InputError(f"{source!r} cannot be read: {error.strerror}. Check the path.") from error
    kind = next((kind for magic, kind in _IMAGE_TYPES.items() if data.startswith(magic)), None)
    if kind is None:
        raise InputError("The picture is not a PNG, JPEG, GIF or BMP. Convert it to one of those.")
    address = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}


def _unknown(name: str, known: frozenset[str]) -> str:
    if name == "stream":
        return "stream is not a parameter. Use stream_chat or stream_complete."
    nearest = (
        [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, known)
    )
    advice = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{name} is not a parameter of this call. {advice}`extra` passes anything unchecked."
