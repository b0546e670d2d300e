"""A Responses request, as a chat."""

import functools
from typing import Literal

import msgspec

from llamasup.conversation.decoding import Json, read, take, unsupported, without_nulls
from llamasup.conversation.dialects.base import (
    BUILT_IN_TOOLS,
    CHAT,
    Lack,
    Translation,
    as_count,
    check_lacks,
    with_extra_params,
)
from llamasup.conversation.dialects.chat import ASK_IN_THE_PROMPT, MODERATION, STORE
from llamasup.conversation.dialects.responses.answers import ResponsesEncoder
from llamasup.conversation.dialects.responses.items import NOTHING_IS_STORED, read_input

_LACKS = (
    Lack("background", 'Use "stream" for a long answer.'),
    Lack("conversation", NOTHING_IS_STORED),
    Lack("previous_response_id", NOTHING_IS_STORED),
    Lack("prompt", NOTHING_IS_STORED, is_asked_by=lambda value: isinstance(value, dict)),
    MODERATION,
    Lack("context_management", "Nothing is compacted.", is_refused=False),
    STORE,
    Lack("post_sampling_probs", f"This API has no place for them. Use {CHAT}."),
)


class _Text(msgspec.Struct):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _AllowedTools(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def decode(body: Json) -> Translation:
    ignored = check_lacks(body, _LACKS)
    if read(body.get("text", {}), _Text, "text").verbosity:
        ignored["text.verbosity"] = ASK_IN_THE_PROMPT
    if body.get("truncation") == "auto":
        ignored["truncation"] = "A prompt that is too long is refused."
    asked = {name: value for name, value in body.items() if name != "input"}
    instructions = take(body, "instructions", str)
    body["messages"], added_tools = read_input(instructions, body.pop("input", None))
    offered = [*(take(body, "tools", list[Json]) or ()), *added_tools]
    functions = [_function(one) for one in offered if one.get("type") == "function"]
    if functions:
        body["tools"] = [{"type": "function", "function": one} for one in functions]
    if len(functions) < len(offered):
        ignored |= BUILT_IN_TOOLS
    if choice := take(body, "tool_choice", str | Json):
        body["tool_choice"] = _tool_choice(choice)
    top, included = take(body, "top_logprobs", int), take(body, "include", list[str]) or ()
    if top or "message.output_text.logprobs" in included:
        body |= {"logprobs": True, "top_logprobs": top or 1}  # With 0, the engine gives nothing.
    translate_parameters(body)
    encoder = functools.partial(ResponsesEncoder, asked)
    return Translation(with_extra_params(body), encoder, CHAT, ignored)


def decode_count(body: Json) -> Translation:
    return as_count(decode(body | {"stream": False}), {"object": "response.input_tokens"})


def translate_parameters(body: Json) -> None:
    """Give the engine's names to this API's settings, in a request or in a preset."""
    if (limit := take(body, "max_output_tokens", int)) is not None:
        body["max_tokens"] = limit
    if (reasoning := take(body, "reasoning", _Reasoning)) and reasoning.effort:
        body["reasoning_effort"] = reasoning.effort
    if (text := take(body, "text", _Text)) and (wanted := text.format):
        kinds = Literal["text", "json_object", "json_schema"]
        if read(wanted.get("type"), kinds, "text.format.type") == "json_schema":
            wanted = {"type": "json_schema", "json_schema": _without_type(wanted)}
        body["response_format"] = wanted


def _function(tool: Json) -> Json:
    return without_nulls(_without_type(tool))


def _without_type(value: Json) -> Json:
    return {name: one for name, one in value.items() if name != "type"}


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") == "allowed_tools":
        allowed = read(choice, _AllowedTools, "tool_choice")
        tools = [_named(one) for one in allowed.tools if one.get("type") == "function"]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
    if choice.get("type") != "function":
        raise unsupported("tool_choice.type", "Only a function can be demanded.")
    return _named(choice)


def _named(choice: Json) -> Json:
    name = read(choice.get("name"), str, "tool_choice.name")
    return {"type": "function", "function": {"name": name}}
