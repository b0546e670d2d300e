"""A format together with tools. The engine's grammar can demand either, but not one of the two.

So the format becomes one more tool, and some call is demanded. That tool's call is the answer.
"""

import contextlib

import msgspec

from llamasup.conversation.decoding import InvalidRequest, Json, to_json
from llamasup.conversation.schemas import answer_schema, schemas_in

NAME, ARGUMENT = "final_answer_to_user", "answer"
_DESCRIPTION = "Give your answer to the user. Call this once you need no other tool."


def offer_the_format_as_a_tool(body: Json) -> bool:
    """Return whether the answer's events now have to go through an `AnswerTool`."""
    choice = body.get("tool_choice", "auto")
    if not body.get("tools") or choice == "none" or (schema := answer_schema(body)) is None:
        return False
    body.pop("response_format", None)
    body.pop("json_schema", None)
    tool = {"type": "function", "function": {"name": NAME, "description": _DESCRIPTION}}
    match choice:
        case "auto":
            body["tool_choice"] = "required"
        case {"allowed_tools": {"mode": "auto", "tools": list(tools)}}:
            allowed = {"mode": "required", "tools": [*tools, tool]}
            body["tool_choice"] = choice | {"allowed_tools": allowed}
        case _:
            return False  # A call is demanded, so there will be no text to format.
    if any(one["function"]["name"] == NAME for one in body["tools"]):
        raise InvalidRequest(f'With a format, the name "{NAME}" is taken. Rename that tool.')
    body["tools"] = [*body["tools"], tool | {"function": _function(schema)}]
    return True


def _function(given: Json) -> Json:
    schema = msgspec.json.decode(to_json(given))
    for one in schemas_in(schema):
        if isinstance(ref := one.get("$ref"), str) and ref.startswith("#"):
            one["$ref"] = f"#/properties/{ARGUMENT}{ref[1:]}"
    parameters = {"type": "object", "properties": {ARGUMENT: schema}, "required": [ARGUMENT]}
    return {"name": NAME, "description": _DESCRIPTION, "parameters": parameters}


class AnswerTool:
    """Turns that tool's call in one choice's events into content, which comes with the last."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # the client's index of each other call, by the engine's
        self._answers: dict[int, list[str]] = {}

    def rewrite(self, choice: Json) -> None:
        delta = choice["delta"]
        if text := delta.pop("content", None):  # Clients read all content as the JSON.
            delta["reasoning_content"] = (delta.get("reasoning_content") or "") + text
        if calls := [one for one in delta.pop("tool_calls", ()) if self._is_the_clients(one)]:
            delta["tool_calls"] = [one | {"index": self._numbers[one["index"]]} for one in calls]
        if choice.get("finish_reason") and self._answers:
            with contextlib.suppress(ValueError, KeyError):  # A limit has cut it.
                arguments = "".join(next(iter(self._answers.values())))
                answer = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])[ARGUMENT]
                delta["content"] = bytes(answer).decode()
            if choice["finish_reason"] == "tool_calls" and not self._numbers:
                choice["finish_reason"] = "stop"

    def _is_the_clients(self, fragment: Json) -> bool:
        index, function = fragment["index"], fragment.get("function") or {}
        if index in self._answers or function.get("name") == NAME:
            self._answers.setdefault(index, []).append(function.get("arguments") or "")
            return False
        self._numbers.setdefault(index, len(self._numbers))
        return True
