"""Making chat messages from the flat parts of Messages and Responses, in their order.

An assistant's message renders as its reasoning, then its content, then its calls. So a part that
comes after a later kind begins a new message.
"""

from collections.abc import Iterable
from typing import Any

from llamasup.conversation.decoding import Json, take
from llamasup.conversation.request import Part


class Turns:
    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._open: Json = {}  # the message that can take more

    def messages(self) -> list[Json]:
        for message in self._messages:
            if isinstance(parts := message["content"], list) and len(parts) < 2:
                message["content"] = as_text_if_possible(parts)
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        return self._messages

    def end_message(self) -> None:
        """The assistant's messages in a row are one turn, in both APIs."""
        if self._open.get("role") != "assistant":
            self._open = {}

    def say(self, role: str, parts: Iterable[Part], fields: Json | None = None) -> None:
        """`fields` are the message's further ones, which a template may read."""
        for part in parts:
            if self._open.get("role") != role:
                self._begin(role)
            elif "tool_calls" in self._open:
                if not part.get("text", "media").strip():
                    continue  # Blank text says nothing, and would part a call from its result.
                self._begin(role)
            self._open["content"].append(part)
        if fields and self._open.get("role") == role:
            self._add_fields(dict(fields))

    def think(self, text: str) -> None:
        if not text:
            return
        message = self._open
        if message.get("role") != "assistant" or message["content"] or "tool_calls" in message:
            message = self._begin("assistant")
        message.setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        if self._open.get("role") != "assistant":
            self._begin("assistant")
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._open.setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Part]) -> None:
        self._begin("tool").update(tool_call_id=call_id, content=as_text_if_possible(parts))
        self._open = {}

    def _add_fields(self, fields: Json) -> None:
        if thought := take(fields, "reasoning_content", str):
            self._open.setdefault("reasoning_content", []).append(thought)
        if calls := take(fields, "tool_calls", list[Json]):
            self._open.setdefault("tool_calls", []).extend(calls)
        self._open |= fields

    def _begin(self, role: str) -> Json:
        self._open = {"role": role, "content": []}
        self._messages.append(self._open)
        return self._open


def as_text_if_possible(parts: list[Part]) -> Any:
    """Every template takes a text, but some show only the first of several parts."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join([part["text"] for part in parts])
    return parts
