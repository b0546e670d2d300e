"""The schemas that an answer was promised to fit, and the parts of it that have to be checked."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from llamasup.conversation.answer_tool import AnswerTool, offer_the_format_as_a_tool
from llamasup.conversation.decoding import Json
from llamasup.conversation.events import ChatEvent, is_final
from llamasup.conversation.fold import Fold
from llamasup.conversation.schemas import answer_schema, places_of


class Claim(NamedTuple):
    subject: str
    schema: Json
    text: str


@dataclass(frozen=True)
class Promises:
    answer: Json | None
    calls: dict[str, Json]  # of the strict tools, by their names
    prefill: str
    has_an_answer_tool: bool


def make_promises(body: Json, *, is_chat: bool) -> Promises | None:
    """Read them from a request, and change it so that the engine can keep them."""
    answer = answer_schema(body) if is_chat or "grammar" not in body else None
    if not is_chat:  # The engine reads no other format there.
        return Promises(answer, {}, "", False) if answer and "json_schema" in body else None
    calls = {
        one.tool: one.schema
        for one in places_of(body)
        if one.tool is not None and one.holder.get("strict") is True
    }
    if answer is None and not calls:
        return None
    last = body["messages"][-1] if body["messages"] else {}
    prefill = last.get("content") if last.get("role") == "assistant" else None
    text = prefill if isinstance(prefill, str) else ""
    return Promises(answer, calls, text, offer_the_format_as_a_tool(body))


class Claims:
    """Follows an answer's choices. One that a limit has cut says so, and claims nothing."""

    def __init__(self, promises: Promises) -> None:
        self._promises = promises
        self._folds: dict[int, Fold] = defaultdict(Fold)
        self._answer_tools: dict[int, AnswerTool] = defaultdict(AnswerTool)

    def add(self, event: Json) -> list[Claim]:
        """Return those of the choices that this event finishes."""
        claims = []
        for choice in event.get("choices", [event]) if "prompt_progress" not in event else ():
            index = choice.get("index", 0)
            if self._promises.has_an_answer_tool:
                self._answer_tools[index].rewrite(choice)
            delta = choice.get("delta", {"content": choice.get("text") or choice.get("content")})
            self._folds[index].add(ChatEvent(choices=[{"index": 0, "delta": delta}]))
            is_cut = choice.get("finish_reason") == "length" or choice.get("stop_type") == "limit"
            if is_final(choice) and not is_cut:
                claims += self._of(self._folds.pop(index).whole()["choices"][0]["message"])
        return claims

    def _of(self, message: Json) -> list[Claim]:
        promises, text = self._promises, message["content"]
        functions = [one["function"] for one in message.get("tool_calls", ())]
        claims = [
            Claim(f"call of {one['name']}", promises.calls[one["name"]], one["arguments"])
            for one in functions
            if one["name"] in promises.calls
        ]
        if promises.answer and (not functions or (text and promises.has_an_answer_tool)):
            whole = text if text.startswith(promises.prefill) else promises.prefill + text
            claims.append(Claim("answer", promises.answer, whole))
        return claims
