"""The official SDKs' types as the judge of what is sent, and as a source of what may be asked."""

import collections.abc
import functools
import json
import types
import typing

import anthropic.types
import ollama
import openai.types.chat
import openai.types.responses
import pydantic
import typing_extensions

CHAT, RESPONSES, MESSAGES, OLLAMA = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
)
_REPLIES = {
    CHAT: openai.types.chat.ChatCompletion,
    RESPONSES: openai.types.responses.Response,
    MESSAGES: anthropic.types.Message,
    OLLAMA: ollama.ChatResponse,
}
_EVENTS = {
    CHAT: openai.types.chat.ChatCompletionChunk,
    RESPONSES: openai.types.responses.ResponseStreamEvent,
    MESSAGES: anthropic.types.RawMessageStreamEvent | anthropic.types.ErrorResponse,
    OLLAMA: ollama.ChatResponse,
}
_adapter = functools.cache(pydantic.TypeAdapter)


def valid_reply(path, data):
    """The SDKs themselves construct their replies without a check."""
    _adapter(_REPLIES[path]).validate_json(data, strict=True)
    return json.loads(data)


def valid_events(path, text):
    lines = [line.removeprefix("data: ") for line in text.split("\n")]
    lines = [line for line in lines if line.startswith("{")]
    for line in lines:
        _adapter(_EVENTS[path]).validate_json(line, strict=True)
    events = [*map(json.loads, lines)]
    if path in (RESPONSES, MESSAGES):
        names = [line[7:] for line in text.split("\n") if line.startswith("event: ")]
        assert names == [event["type"] for event in events]
    return events


def examples(kind, values, depth=6):
    """Yield values of a type, so that each member of each union in it comes at least once.

    `values` has the texts of the fields whose content matters, by their names.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from examples(member, values, depth)
    elif origin is typing.Literal:
        yield from arguments[:1]
    elif typing_extensions.is_typeddict(kind):
        yield from _objects(kind, values, depth - 1) if depth else ()
    elif origin is dict or origin is collections.abc.Mapping or kind is object:
        yield {}
    elif origin:
        yield from ([one] for one in examples(arguments[0], values, depth))
    elif kind in (str, int, float, bool, types.NoneType):
        yield "text" if kind is str else kind()


def _objects(kind, values, depth):
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    choices = {
        name: [*examples(hint, values, depth)]
        for name, hint in typing_extensions.get_type_hints(kind).items()
    }
    for name in choices.keys() & values.keys():
        choices[name] = [values[name] if one == "text" else one for one in choices[name]]
    required = [
        name
        for name, hint in marked.items()
        if kind.__total__ or typing.get_origin(hint) is typing.Required
    ]
    if all(choices[name] for name in required):
        least = {name: choices[name][0] for name in required}
        yield least
        for name, options in choices.items():
            yield from (least | {name: one} for one in options[name in least :])
