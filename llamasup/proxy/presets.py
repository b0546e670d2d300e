"""Filling a preset's defaults into a request. Whatever the request says itself wins."""

import codecs
import contextlib
from typing import Any

import msgspec

from llamasup.plan.config.presets import Preset
from llamasup.proxy.request import Request

Body = dict[str, Any]  # Its values stay unparsed until they are needed.

# The dialects' names for one thing. A request that has any of them has made its choice.
_SYNONYMS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    ("stop", "stop_sequences"),
    ("n", "n_cmpl"),
    (
        *("response_format", "json_schema", "grammar"),
        *("text.format", "output_config.format", "output_format"),
    ),
    ("reasoning_effort", "reasoning.effort", "output_config.effort"),
    ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking.budget_tokens"),
)
_KWARGS = "chat_template_kwargs"
_NULL = msgspec.Raw(b"null")


class _Message(msgspec.Struct):
    role: Any = None


def with_preset(request: Request, preset: Preset) -> bytes:
    """Return the new body. One that is malformed is left for the worker to refuse."""
    with contextlib.suppress(ValueError, RecursionError):
        text = request.body.removeprefix(codecs.BOM_UTF8)
        body: Body = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        # A null means "not set", but llama-server would let it hide a synonym's default.
        body = {name: value for name, value in body.items() if value != _NULL}
        if preset.system and request.route.system and not _has_a_system_prompt(body):
            _add_system_prompt(body, request.route.system, preset.system)
        _add_defaults(body, dict(preset.defaults), request.dialect.plain_fields)
        return msgspec.json.encode(body)
    return request.body


def _add_defaults(body: Body, defaults: Body, plain_fields: tuple[str, ...]) -> None:
    kwargs = dict(defaults.pop(_KWARGS, {}))
    if _value(body, "thinking") is not None:  # That is how Messages says it.
        kwargs.pop("enable_thinking", None)
    missing = {name: value for name, value in defaults.items() if not _is_given(body, name)}
    if kwargs and isinstance(own := _value(body, _KWARGS) or {}, dict):
        missing[_KWARGS] = kwargs | own
    extra = {
        name: missing.pop(name)
        for name in list(missing)
        if plain_fields and name not in plain_fields
    }
    if extra and isinstance(own := _value(body, "extra_params") or {}, dict):
        missing["extra_params"] = extra | own
    body |= missing


def _is_given(body: Body, name: str) -> bool:
    names = next((group for group in _SYNONYMS if name in group), (name,))
    paths = (prefix + one for one in names for prefix in ("", "extra_params."))
    return any(_value(body, path) is not None for path in paths)


def _value(body: Body, path: str) -> Any:
    first, *rest = path.split(".")
    value = msgspec.json.decode(body[first]) if isinstance(body.get(first), msgspec.Raw) else None
    for key in rest:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _has_a_system_prompt(body: Body) -> bool:
    if any(_value(body, field) is not None for field in ("system", "instructions")):
        return True
    lists = (body[field] for field in ("messages", "input") if _is_a_list(body.get(field)))
    messages = (one for raw in lists for one in msgspec.json.decode(raw, type=list[_Message]))
    return any(one.role in ("system", "developer") for one in messages)


def _add_system_prompt(body: Body, field: str, text: str) -> None:
    if field != "messages":
        body[field] = text
    elif _is_a_list(body.get(field)):
        messages = msgspec.json.decode(body[field], type=list[msgspec.Raw])
        body[field] = [{"role": "system", "content": text}, *messages]


def _is_a_list(value: object) -> bool:
    return isinstance(value, msgspec.Raw) and memoryview(value)[0] == ord("[")
