"""What a stream's client has got, so that a second run of its request can complete it.

A worker that was handed the first run's tokens resumes from them, and sends their text again. Any
other generates anew, with the same seed. Either way, its answer must begin with exactly what the
client has, and only what follows is sent.
"""

from collections import defaultdict
from collections.abc import Iterator

from llamasup.conversation.decoding import Json
from llamasup.conversation.events import choice_of, is_final

MAX_PIECES = 1 << 20  # A token makes one, or two with its probabilities.
_PROBABILITIES = "probabilities"
_FIELDS = frozenset({"role", "reasoning_content", "content", "text", "tokens"})
_ONLY_ONCE = ("role", "id", "name")

# A channel is one part of a choice that grows, such as its content or one call's arguments.
Channel = str | tuple[int, str]


class Diverged(Exception):
    """Its argument says how the second run differs from the first."""


class Transcript:
    def __init__(self) -> None:
        self._sent: dict[int, dict[Channel, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._pieces = 0
        self._finished: set[int] = set()
        self._due: dict[int, dict[Channel, _Due]] = {}  # what the second run has yet to repeat

    @property
    def is_whole(self) -> bool:
        return self._pieces <= MAX_PIECES

    def rewind(self, *, is_resumed: bool) -> None:
        """Expect it all again. Only resumed tokens come without their probabilities."""
        self._due = {
            index: {
                channel: _Due("".join(pieces))
                for channel, pieces in channels.items()
                if not (is_resumed and channel == _PROBABILITIES)
            }
            for index, channels in self._sent.items()
            if index not in self._finished
        }

    def take(self, index: int, event: Json) -> bool:
        """Cut from an event what the client has, note the rest, and say whether to send it."""
        if index in self._finished:
            return False
        choice = choice_of(event)
        if self._due.get(index) and not self._skip(self._due[index], choice):
            return False
        if self._pieces <= MAX_PIECES:
            sent = self._sent[index]
            for channel, holder, key in _growing_fields(choice):
                sent[channel].append(_comparable_content(holder, key))
                self._pieces += 1
        if is_final(choice):
            self._finished.add(index)
        return True

    def check_end(self) -> None:
        if any(self._due.values()):
            raise Diverged("its replay ended sooner")

    def _skip(self, due: dict[Channel, "_Due"], choice: Json) -> bool:
        """Return whether anything new is left."""
        for channel, holder, key in list(_growing_fields(choice)):
            if expected := due.get(channel):
                size = expected.skip(_comparable_content(holder, key))
                holder[key] = holder[key][size:]
                if key == "id" or (key in _ONLY_ONCE and not holder[key]):
                    del holder[key]
                if expected.is_over:
                    del due[channel]
        is_new = any(_growing_fields(choice))
        if due and (is_new or is_final(choice)):
            raise Diverged(f"its replay {'gave another answer' if is_new else 'ended sooner'}")
        return is_new or is_final(choice)


class _Due:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    @property
    def is_over(self) -> bool:
        return self._at == len(self._text)

    def skip(self, piece: str) -> int:
        """Return how much of the piece the client has."""
        sent = self._text[self._at : self._at + len(piece)]
        if not piece.startswith(sent):
            raise Diverged("its replay gave another answer")
        self._at += len(sent)
        return len(sent)


def _growing_fields(choice: Json) -> Iterator[tuple[Channel, Json, str]]:
    """Yield each one's channel, and its object and key, in a chat or in a completion."""
    delta = choice.get("delta", choice)
    for key in delta:
        if key in _FIELDS and delta[key]:
            yield key, delta, key
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        for holder, key in ((call, "id"), (function, "name"), (function, "arguments")):
            if holder.get(key):
                yield (call["index"], key), holder, key
    if (logprobs := choice.get("logprobs")) and logprobs.get("content"):
        yield _PROBABILITIES, logprobs, "content"
    elif choice.get("completion_probabilities"):
        yield _PROBABILITIES, choice, "completion_probabilities"


def _comparable_content(holder: Json, key: str) -> str:
    """Ids are random, and probabilities round differently, so only their number is compared."""
    value = holder[key]
    return "#" if key == "id" else value if isinstance(value, str) else "#" * len(value)
