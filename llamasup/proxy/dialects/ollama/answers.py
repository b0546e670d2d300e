"""A worker's answers, as Ollama gives them."""

import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from llamasup.proxy.dialects.base import Json

Shape = Callable[[str, str, list[Json]], Json]  # from the text, the thinking and the tool calls


def as_message(text: str, thinking: str, calls: list[Json]) -> Json:
    more = _without_empty({"thinking": thinking, "tool_calls": calls})
    return {"message": {"role": "assistant", "content": text, **more}}


def as_response(text: str, thinking: str, _: list[Json]) -> Json:
    return {"response": text} | _without_empty({"thinking": thinking})


def head(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


class Text(ABC):
    """A generated text, whole or as a stream."""

    def __init__(self, model: str, shape: Shape, top_logprobs: int | None) -> None:
        self._model = model
        self._shape = shape
        self._top_logprobs = top_logprobs
        self._began = time.monotonic_ns()
        self._reason = "stop"
        self._timings: Json = {}

    @abstractmethod
    def whole(self, body: Json) -> Json: ...

    @abstractmethod
    def event(self, event: Json) -> Iterator[Json]: ...

    def ping(self) -> Json:
        """Clients take no blank line and no comment, so a ping is a chunk without text."""
        return self._chunk()

    def end(self) -> Json:
        return self._chunk() | self._ending()

    def _chunk(
        self,
        text: str | None = None,
        thinking: str | None = None,
        calls: list[Json] | None = None,
        tokens: list[Json] | None = None,
    ) -> Json:
        said = self._shape(text or "", thinking or "", calls or [])
        chunk = head(self._model) | said | {"done": False}
        if tokens and (top := self._top_logprobs) is not None:
            chunk["logprobs"] = [
                _token(one) | {"top_logprobs": [*map(_token, one["top_logprobs"][:top])]}
                for one in tokens
            ]
        return chunk

    def _ending(self) -> Json:
        timings, total = self._timings, time.monotonic_ns() - self._began
        prompt, answer = (int(timings.get(key, 0) * 1e6) for key in ("prompt_ms", "predicted_ms"))
        return {
            "done": True,
            "done_reason": self._reason,
            "total_duration": total,
            "load_duration": max(total - prompt - answer, 0),  # Ollama's too includes the queue.
            "prompt_eval_count": timings.get("cache_n", 0) + timings.get("prompt_n", 0),
            "prompt_eval_cached_count": timings.get("cache_n", 0),
            "prompt_eval_duration": prompt,
            "eval_count": timings.get("predicted_n", 0),
            "eval_duration": answer,
        }


class Chat(Text):
    """From a chat completion. Ollama gives each tool call whole, so its parts are collected."""

    def __init__(self, model: str, shape: Shape, top_logprobs: int | None) -> None:
        super().__init__(model, shape, top_logprobs)
        self._calls: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))

    def whole(self, body: Json) -> Json:
        self._timings = body.get("timings") or {}
        return self._said(body["choices"][0], "message") | self._ending()

    def event(self, event: Json) -> Iterator[Json]:
        self._timings = event.get("timings") or self._timings
        # Even a chunk that says nothing is sent, since a long call would leave the stream silent.
        return (self._said(choice, "delta") for choice in event.get("choices") or ())

    def _said(self, choice: Json, key: str) -> Json:
        part, reason = choice.get(key) or {}, choice.get("finish_reason")
        for number, call in enumerate(part.get("tool_calls") or ()):
            so_far = self._calls[call.get("index", number)]
            for name, piece in {"id": call.get("id"), **call.get("function", {})}.items():
                so_far[name] += piece or ""
        if reason == "length":
            self._reason = "length"
        calls = [_whole_call(*pair) for pair in self._calls.items()] if reason else []
        tokens = (choice.get("logprobs") or {}).get("content")
        return self._chunk(part.get("content"), part.get("reasoning_content"), calls, tokens)


class Completion(Text):
    """From one of llama-server's own completions."""

    def whole(self, body: Json) -> Json:
        return self._said(body) | self._ending()

    def event(self, event: Json) -> Iterator[Json]:
        yield self._said(event)

    def _said(self, part: Json) -> Json:
        self._timings = part.get("timings") or self._timings
        if part.get("stop_type") == "limit":
            self._reason = "length"
        return self._chunk(part.get("content"), tokens=part.get("completion_probabilities"))


def embeddings(model: str) -> Callable[[Json], Json]:
    began = time.monotonic_ns()
    return lambda body: {
        "model": model,
        "embeddings": [one["embedding"] for one in body["data"]],
        "total_duration": time.monotonic_ns() - began,
        "prompt_eval_count": body["usage"]["prompt_tokens"],
    }


def embedding(body: Json) -> Json:
    return {"embedding": body["data"][0]["embedding"]}


def _whole_call(index: int, call: dict[str, str]) -> Json:
    try:
        arguments = dict(json.loads(call["arguments"]))
    except (ValueError, TypeError):
        raise ValueError(
            f"The answer ended inside its call of {call['name']}, and Ollama's API has no form "
            "for half a call. Raise num_predict or the context."
        ) from None
    function = {"index": index, "name": call["name"], "arguments": arguments}
    return {"id": call["id"], "function": function}


def _token(token: Json) -> Json:
    return {key: token.get(key) for key in ("token", "logprob", "bytes")}


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
