"""The soak's mix of requests, and what can come of each."""

import asyncio
import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import httpx

from llamasup.supervisor.connection import request_head


class Outcome(StrEnum):
    WHOLE = "whole and right"
    STREAM_ERROR = "chat or text stream ended by an error event"
    OTHER_STREAM_ERROR = "messages or responses stream ended by an error event"
    HIT_THRICE = "failed, after three faults hit it"
    FAILED = "failed otherwise"
    WRONG = "wrong"
    SILENTLY_CUT = "silently cut"


@dataclass(frozen=True)
class Question:
    path: str
    stream: bool
    prompt: str
    tokens: int

    @property
    def body(self) -> dict[str, object]:
        # Every route's way to name a prompt; each ignores the others.
        prompts = {"prompt": self.prompt, "input": self.prompt, "content": self.prompt}
        if self.path.endswith(("chat/completions", "messages")):
            prompts = {}
        messages = {} if prompts else {"messages": [{"role": "user", "content": self.prompt}]}
        limits = {"max_tokens": self.tokens, "max_output_tokens": self.tokens}
        return {**prompts, **messages, **limits, "temperature": 0, "stream": self.stream}


def questions() -> list[Question]:
    paths = (
        "/v1/chat/completions",
        "/v1/completions",
        "/completion",
        "/v1/messages",
        "/v1/responses",
    )
    generating = [
        Question(path, stream, prompt, tokens)
        for path in paths
        for stream in (False, True)
        for prompt, tokens in (("Hello", 20), ("Name a colour", 60), ("Tell me more", 150))
    ]
    return [*generating, Question("/tokenize", False, "Hello", 0)]


async def ask(http: httpx.AsyncClient, question: Question) -> tuple[Outcome, str]:
    """The outcome, taking any answer that looks whole as such, and the text or the error."""
    try:
        response = await http.post(question.path, json=question.body)
    except httpx.HTTPError as error:
        return Outcome.FAILED, repr(error)
    if not response.is_success:
        thrice = "times in a row" in response.text
        return Outcome.HIT_THRICE if thrice else Outcome.FAILED, response.text
    if not question.stream:
        return Outcome.WHOLE, _text(response.json())
    payloads = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    events = [json.loads(payload) for payload in payloads if payload != "[DONE]"]
    last = events[-1] if events else {}
    if "error" in last:
        completable = "completion" in question.path
        return Outcome.STREAM_ERROR if completable else Outcome.OTHER_STREAM_ERROR, str(last)
    ended = last.get("type") in ("message_stop", "response.completed", "response.incomplete")
    if not (ended or last.get("stop") or payloads[-1:] == ["[DONE]"]):
        return Outcome.SILENTLY_CUT, response.text[-200:]
    if len({event.get("id") for event in events}) > 1:
        return Outcome.WRONG, "several ids"
    return Outcome.WHOLE, "".join(map(_text, events))


async def ask_and_leave(url: httpx.URL, question: Question, seconds: float) -> None:
    body = json.dumps(question.body).encode()
    _, writer = await asyncio.open_connection(url.host, url.port)
    try:
        writer.write(request_head("POST", question.path.encode(), len(body)) + body)
        await asyncio.sleep(seconds)
    finally:
        writer.transport.abort()


def _text(value: Any, key: str = "") -> str:
    """All that was generated, whatever the route's shape."""
    if isinstance(value, dict):
        return "".join(_text(item, name) for name, item in value.items())
    if isinstance(value, list):
        return "".join(_text(item, key) for item in value)
    return str(value or "") if key in ("content", "text", "delta", "tokens") else ""
