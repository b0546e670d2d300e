"""Ollama's requests, as those that a worker takes. Each field is carried, refused or reported."""

import functools
import itertools
import json
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from llamasup.conversation.bounds import LONGEST_WINDOW
from llamasup.conversation.decoding import InvalidRequest, Json, take, unsupported, without_nulls
from llamasup.conversation.dialects.base import CHAT, UNLOAD, Encoder, Rewriter, Translation
from llamasup.conversation.dialects.ollama import answers
from llamasup.conversation.request import Part, call_id_for, image_part, text_part
from llamasup.conversation.schemas import drop_null_keywords

_SAMPLING = {
    **{
        name: name
        for name in (
            *("seed", "stop", "temperature", "top_k", "top_p", "min_p", "typical_p"),
            *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
            *("mirostat", "mirostat_tau", "mirostat_eta"),
        )
    },
    "num_predict": "max_tokens",
    "num_keep": "n_keep",
}
_OF_THE_CONFIG = {
    "keep_alive": "idle-unload and pinned",
    "num_ctx": "ctx-size",
    "num_batch": "batch-size",
    "num_gpu": "n-gpu-layers",
    "main_gpu": "main-gpu",
    "num_thread": "threads",
    "use_mmap": "load-mode",
    "use_mlock": "load-mode",
}
_REASONS = {
    **{name: f"The config decides that, with {own}." for name, own in _OF_THE_CONFIG.items()},
    **dict.fromkeys(("truncate", "shift"), "A prompt that is too long is refused."),
}
_NOT_HERE = "llama-server has no such setting for this request."
_NO_TIME = re.compile(r"0+(\.0*)?[a-z]*")


class _Function(msgspec.Struct):
    name: str
    arguments: Json | str | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Body:
    """A request's fields. Those that nobody takes are reported, so none is dropped in silence."""

    def __init__(self, fields: Json) -> None:
        self._fields = fields
        self.model: str = self.take("model", str) or ""
        self._options = without_nulls(self.take("options", Json) or {})

    def take(self, name: str, kind: Any) -> Any:
        return take(self._fields, name, kind)

    def take_messages(self) -> list[_Message]:
        given = self._fields.get("messages")
        messages: list[_Message] = self.take("messages", list[_Message]) or []
        for message in given or ():
            unknown = (name for name in message if name not in _Message.__struct_fields__)
            self._fields |= {f"messages.{name}": True for name in unknown if message[name]}
        return messages

    def take_if_zero(self, name: str) -> bool:
        """A duration is a number of seconds, or a text such as "5m"."""
        if is_zero := bool(_NO_TIME.fullmatch(str(self._fields.get(name)))):
            del self._fields[name]
        return is_zero

    def refuse(self, name: str, advice: str) -> None:
        if self._fields.get(name):
            raise unsupported(name, advice)

    def sampling(self) -> Json:
        """Take what every request for text has."""
        own = [name for name in self._options if name in _SAMPLING]
        fields = {_SAMPLING[name]: self._options.pop(name) for name in own}
        if isinstance(limit := fields.get("max_tokens"), int) and limit <= 0:
            fields["max_tokens"] = -1  # To Ollama, each of these means no limit.
        if fields.get("repeat_last_n") == -1:
            fields["repeat_last_n"] = LONGEST_WINDOW  # The engine has no value for "all".
        # A preset's default must not add choices.
        return fields | {"stream": self.take("stream", bool) is not False, "n": 1}

    def schema(self) -> Json | None:
        match wanted := self.take("format", Json | str):
            case None | "":
                return None
            case "json":
                return {"type": "object"}
            case dict():
                drop_null_keywords(wanted)
                return wanted
        raise InvalidRequest('"format" must be "json" or a JSON schema.')

    def top_logprobs(self) -> int | None:
        """Return None if it wants no probabilities at all."""
        return (self.take("top_logprobs", int) or 0) if self.take("logprobs", bool) else None

    def to(self, path: str, body: Json, encoder: Callable[[Json], Encoder]) -> Translation:
        asked = [name for name, value in self._fields.items() if _asks(name, value)]
        ignored = {name: _REASONS.get(name, _NOT_HERE) for name in (*asked, *self._options)}
        return Translation(without_nulls(body), encoder, path, ignored)

    def to_one_reply(self, path: str, body: Json, rewrite: Callable[[Json], Json]) -> Translation:
        return self.to(path, body, lambda _: Rewriter(rewrite))


def _asks(name: str, value: object) -> bool:
    """Go's clients send every field, with an empty value where they want nothing."""
    return value is not None if name == "keep_alive" else bool(value)


def chat(fields: Json) -> Translation:
    body = _Body(fields)
    if not (messages := body.take_messages()):
        return _load_or_unload(body, answers.as_message)
    tools = [{"type": "function"} | tool for tool in body.take("tools", list[Json]) or ()]
    drop_null_keywords(tools)  # Go's clients write a null for each list or map that is empty.
    return _chat(body, messages, answers.as_message, tools or None)


def generate(fields: Json) -> Translation:
    body = _Body(fields)
    body.refuse("template", 'It is a Go template. Fill it in yourself, and set "raw".')
    body.refuse("context", "Send the whole conversation to /api/chat.")
    prompt, suffix = body.take("prompt", str) or "", body.take("suffix", str)
    is_raw = body.take("raw", bool)
    if suffix and is_raw:
        raise InvalidRequest('"raw" leaves no place for "suffix". Leave one of them out.')
    if suffix:
        return _complete(body, "/infill", {"input_prefix": prompt, "input_suffix": suffix})
    if is_raw and prompt:
        return _complete(body, "/completion", {"prompt": prompt})
    if not ((images := body.take("images", list[str])) or prompt):
        return _load_or_unload(body, answers.as_response)
    system = [_Message("system", text)] if (text := body.take("system", str)) else []
    return _chat(body, [*system, _Message("user", prompt, images=images)], answers.as_response)


def embed(fields: Json) -> Translation:
    body = _Body(fields)
    if not (texts := body.take("input", str | list[str])):
        return _load(body, {"model": body.model, "embeddings": []})
    # Ollama cuts a long input unless it is told not to. We do so only if we are told to.
    given = {"truncate": body.take("truncate", bool), "dimensions": body.take("dimensions", int)}
    wanted = {name: value for name, value in given.items() if value}
    return body.to_one_reply(
        "/v1/embeddings", {"input": texts, **wanted}, answers.embeddings(body.model)
    )


def embeddings(fields: Json) -> Translation:
    """The older route takes one text, and does not normalise its vector."""
    body = _Body(fields)
    if not (text := body.take("prompt", str)):
        return _load(body, {"embedding": []})
    return body.to_one_reply(
        "/v1/embeddings", {"input": text, "embd_normalize": -1}, answers.embedding
    )


def _chat(
    body: _Body, messages: list[_Message], shape: answers.Shape, tools: list[Json] | None = None
) -> Translation:
    think, schema, top = body.take("think", bool | str), body.schema(), body.top_logprobs()
    fields = body.sampling() | {"messages": _messages(messages), "tools": tools}
    if fields["stream"]:
        fields["stream_options"] = {"include_usage": True}
    if schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if think is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": bool(think)}
        fields["reasoning_effort"] = think if think and isinstance(think, str) else None
    if top is not None:
        fields |= {"logprobs": True, "top_logprobs": top or 1}
    encoder = functools.partial(answers.Chat, body.model, shape, top, time.monotonic_ns())
    return replace(body.to(CHAT, fields, encoder), thinking_field="think" if think else None)


def _complete(body: _Body, path: str, prompt: Json) -> Translation:
    for name in ("system", "images"):
        body.refuse(name, 'With "raw" or "suffix", the prompt is all that the model gets.')
    top = body.top_logprobs()
    fields = body.sampling() | prompt | {"json_schema": body.schema()}
    fields["n_probs"] = None if top is None else top or 1
    shape, began = answers.as_response, time.monotonic_ns()
    return body.to(
        path, fields, functools.partial(answers.Completion, body.model, shape, top, began)
    )


def _load_or_unload(body: _Body, shape: answers.Shape) -> Translation:
    """That is what a request without a prompt means to Ollama."""
    body.take("stream", bool)
    done = answers.head(body.model) | shape("", "", []) | {"done": True}
    if body.take_if_zero("keep_alive"):
        return body.to_one_reply(UNLOAD, {}, lambda _: done | {"done_reason": "unload"})
    return _load(body, done | {"done_reason": "load"})


def _load(body: _Body, answer: Json) -> Translation:
    """Any request loads its model, and this is the least that a worker can be asked."""
    return body.to_one_reply("/tokenize", {"content": ""}, lambda _: answer)


def _messages(messages: list[_Message]) -> list[Json]:
    """Ollama's calls need no ids, but templates do. Ours are the same at each turn."""
    result, numbers = [], itertools.count()
    unanswered: dict[str, str] = {}  # the function's name, by the call's id
    for message in messages:
        role = message.role.lower()
        turn: Json = {"role": role, "content": _content(message)}
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            calls = [(one.id or call_id_for(next(numbers)), one) for one in message.tool_calls]
            turn["tool_calls"] = [_call(*pair) for pair in calls]
            unanswered = {call_id: one.function.name for call_id, one in calls}
        if role == "tool":
            fits = (
                one for one, name in unanswered.items() if message.tool_name in (None, "", name)
            )
            call_id = message.tool_call_id or next(fits, "")
            names = {"tool_call_id": call_id, "name": unanswered.pop(call_id, message.tool_name)}
            turn |= {key: value for key, value in names.items() if value}
        result.append(turn)
    return result


def _content(message: _Message) -> str | list[Part]:
    if not message.images:
        return message.content or ""
    # The worker tells the format from the data.
    images = (image_part(f"data:image/*;base64,{image}") for image in message.images)
    return [*images, text_part(message.content or "")]


def _call(call_id: str, call: _Call) -> Json:
    given = call.function.arguments or {}
    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}
