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
OTHER_NAMES = {
    "temp": "temperature",
    "max_new_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "stop_sequences": "stop",
}
_SAMPLERS = (
    *("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"),
    *("temperature", "adaptive_p", "infill"),
)
_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"BM": "bmp"}


class Sampling(TypedDict, total=False):
    """Each by llama-server's name. One that is left out has the server's default."""

    model: str | None
    extra: Mapping[str, Any]
    """Sent as it is, unchecked."""

    max_tokens: int | None
    max_completion_tokens: int | None
    n_predict: int | None
    t_max_predict_ms: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    n_indent: int | None

    seed: int | None
    temperature: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    repeat_last_n: int | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    adaptive_target: float | None
    adaptive_decay: float | None
    min_keep: int | None
    samplers: Sequence[str] | None
    backend_sampling: bool | None
    logit_bias: (
        Mapping[int, float] | Mapping[str, float] | Sequence[Sequence[int | str | float]] | None
    )

    grammar: str | None
    json_schema: Mapping[str, Any] | None
    n_probs: int | None
    post_sampling_probs: bool | None
    lora: Sequence[Mapping[str, float]] | None

    id_slot: int | None
    cache_prompt: bool | None
    n_cache_reuse: int | None
    n_keep: int | None
    n_discard: int | None
    timings_per_token: bool | None
    return_progress: bool | None
    sse_ping_interval: int | None


class CompletionParameters(Sampling, total=False):
    return_tokens: bool | None


class Templating(TypedDict, total=False):
    """What shapes a chat's prompt."""

    model: str | None
    extra: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "required", "none"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | str | None


class ChatParameters(Sampling, Templating, total=False):
    n: int | None
    logprobs: bool | None
    top_logprobs: int | None
    response_format: Mapping[str, Any] | None
    reasoning_format: str | None
    reasoning_budget_tokens: int | None
    reasoning_budget_message: str | None


def checked(given: Mapping[str, Any], allowed: type[Any]) -> dict[str, Any]:
    """As fields of the request's body."""
    known = allowed.__optional_keys__
    if faults := [_unknown(name, known) for name in given if name not in known]:
        raise InputError(*faults)
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(fields.get("stop"), str):  # /completion ignores a single one
        fields["stop"] = [fields["stop"]]
    if not isinstance(fields.get("stop", ()), Sequence):
        raise InputError("stop must be a text, or a list of texts.")
    if unknown := [name for name in fields.get("samplers", ()) if name not in _SAMPLERS]:
        raise InputError(f"{unknown[0]!r} is no sampler. Give a list of: {', '.join(_SAMPLERS)}.")
    choice = fields.get("tool_choice", "auto")
    if not (choice in ("auto", "required", "none") or isinstance(choice, Mapping)):
        raise InputError(
            'tool_choice must be "auto", "required", "none", or '
            '{"type": "function", "function": {"name": NAME}}.'
        )
    extra = fields.pop("extra", {})
    return {**fields, **extra}


def one_answer(body: dict[str, Any]) -> dict[str, Any]:
    prompt = body["prompt"]
    texts = 0 if isinstance(prompt, str) else sum(not isinstance(part, int) for part in prompt)
    if texts > 1 or body.get("n_cmpl", body.get("n", 1)) != 1:
        raise InputError("This call gives one answer to one prompt. Make several, or use request.")
    return body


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
    nearest = [OTHER_NAMES[name]] if name in OTHER_NAMES else difflib.get_close_matches(name, known)
    advice = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{name} is not a parameter of this call. {advice}`extra` passes anything unchecked."
