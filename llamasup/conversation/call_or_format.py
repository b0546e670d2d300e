"""A format together with tools. Under a format's grammar, the engine lets no model make a call.

So the model is first asked without the format. If it makes no call, that answer is dropped, and it
is asked again with the format. The prompt is the same, and so comes from the cache.
"""

from collections.abc import Mapping

from llamasup.conversation.decoding import Json
from llamasup.conversation.events import choice_of

MAX_TEXT_BEFORE_A_CALL = 1000  # characters


class NoCall(Exception):
    """The model answers, so it has to be asked for the format."""


def without_the_format(body: Json) -> Json:
    return {key: one for key, one in body.items() if key not in ("response_format", "json_schema")}


def may_call(body: Mapping[str, object]) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") != "none"


def must_call(body: Json) -> bool:
    match body.get("tool_choice", "auto"):
        case "auto" | "none" | {"allowed_tools": {"mode": "auto"}}:
            return False
    return True


class UntilACall:
    """Holds an answer's events back until it makes a call."""

    def __init__(self, *, is_certain: bool) -> None:
        self._held: list[Json] | None = None if is_certain else []
        self._characters = 0

    def add(self, event: Json) -> list[Json]:
        """Return the events that may now be sent, or raise `NoCall`."""
        choice = choice_of(event)
        delta = choice.get("delta", {})
        if text := delta.pop("content", None):  # Clients would read it as the format's JSON.
            delta["reasoning_content"] = (delta.get("reasoning_content") or "") + text
            self._characters += len(text)
        if self._held is None:
            return [event]
        self._held.append(event)
        reason = choice.get("finish_reason")
        if delta.get("tool_calls") or (reason == "length" and not self._characters):
            held, self._held = self._held, None
            return held
        if reason or self._characters > MAX_TEXT_BEFORE_A_CALL:
            raise NoCall
        return []
