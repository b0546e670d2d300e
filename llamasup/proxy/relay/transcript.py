"""What a stream's client has got, kept so that the stream can be completed after a crash.

A patched worker puts the ids of its tokens into the stream, as comments that no client gets.
"""

import re

from llamasup.proxy.request import ByteBudget

MAX_TRANSCRIPT_BYTES = 64 << 20  # some 250,000 tokens of a chat
# Generated text cannot match this, since its line breaks are escaped.
_TOKENS = re.compile(rb"^: tokens ([\d ]*)\n", re.MULTILINE)


def without_tokens(events: bytes) -> bytes:
    return _TOKENS.sub(b"", events)


def only_tokens(events: bytes) -> bytes:
    return b"".join(comment[0] for comment in _TOKENS.finditer(events))


class Transcript:
    """The events with their comments, as long as they stay within bounds."""

    def __init__(self, budget: ByteBudget) -> None:
        self.data: bytearray | None = bytearray()
        self._budget = budget

    def add(self, events: bytes) -> None:
        if self.data is None:
            return
        if len(self.data) + len(events) <= MAX_TRANSCRIPT_BYTES and self._budget.take(len(events)):
            self.data += events
        else:
            self.close()

    def tokens(self) -> list[int]:
        return [int(token) for ids in _TOKENS.findall(self.data or b"") for token in ids.split()]

    def close(self) -> None:
        self._budget.give_back(len(self.data or b""))
        self.data = None
