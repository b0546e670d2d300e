"""The pieces of a streamed answer. One is made for each token, so nothing is validated early."""

from collections.abc import Sequence
from typing import Any, cast

from llamasup.client.replies import ChatReply, Completion, Timings, TokenProbability, Usage
from llamasup.conversation.events import ChatEvent
from llamasup.conversation.fold import Fold


class _Chunk:
    __slots__ = ("data", "text")
    data: dict[str, Any]
    """All that the server sent."""
    text: str

    @property
    def timings(self) -> Timings | None:
        return Timings(**self.data["timings"]) if self.data.get("timings") else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"


class ChatChunk(_Chunk):
    __slots__ = ("_choice",)

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        choices = data.get("choices")
        self._choice: dict[str, Any] = choices[0] if choices else {}
        self.text = self.delta.get("content") or ""

    @property
    def delta(self) -> dict[str, Any]:
        return self._choice.get("delta") or {}

    @property
    def index(self) -> int:
        """Which of `n` choices it belongs to."""
        return self._choice.get("index") or 0

    @property
    def reasoning(self) -> str:
        return self.delta.get("reasoning_content") or ""

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Fragments. The stream's `reply()` joins them."""
        return self.delta.get("tool_calls") or []

    @property
    def finish_reason(self) -> str | None:
        return self._choice.get("finish_reason")

    @property
    def probabilities(self) -> list[TokenProbability]:
        tokens = (self._choice.get("logprobs") or {}).get("content") or ()
        return [TokenProbability(**token) for token in tokens]

    @property
    def usage(self) -> Usage | None:
        return Usage(**self.data["usage"]) if self.data.get("usage") else None


class CompletionChunk(_Chunk):
    __slots__ = ()

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.text = data.get("content") or ""

    @property
    def tokens(self) -> list[int]:
        # A report of the prompt's progress carries a token 0.
        return [] if "prompt_progress" in self.data else self.data.get("tokens") or []

    @property
    def probabilities(self) -> list[TokenProbability]:
        return [TokenProbability(**one) for one in self.data.get("completion_probabilities") or ()]


def joined_chat(chunks: Sequence[ChatChunk]) -> ChatReply:
    fold = Fold()
    for chunk in chunks:
        fold.add(cast(ChatEvent, chunk.data))
    return ChatReply.model_validate(fold.whole())


def joined_completion(chunks: Sequence[CompletionChunk]) -> Completion:
    whole = {
        "content": "".join(chunk.text for chunk in chunks),
        "tokens": [token for chunk in chunks for token in chunk.tokens],
        "completion_probabilities": [one for chunk in chunks for one in chunk.probabilities],
    }
    return Completion.model_validate(chunks[-1].data | whole)
