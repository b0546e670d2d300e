"""Noticing that a conversation's earlier turns were evaluated again."""

from llamasup.conversation.dialects.base import encode
from llamasup.conversation.request import ChatRequest
from llamasup.conversation.usage import Counts

MIN_MISSED_TOKENS = 256  # Reading fewer again is not felt.


def cache_note(counts: Counts, chat: ChatRequest | None, body_bytes: int) -> str | None:
    """Say so if most of what a conversation's earlier turns had left was read again."""
    if chat is None or counts.input is None or counts.cached is None:
        return None
    if counts.cached >= counts.input / 2 or counts.input - counts.cached < MIN_MISSED_TOKENS:
        return None
    answers = [at for at, one in enumerate(chat["messages"]) if one["role"] == "assistant"]
    if not answers:
        return None
    earlier = counts.input * (1 - len(encode(chat["messages"][answers[-1] :])) / body_bytes)
    if counts.cached >= earlier / 2 or earlier - counts.cached < MIN_MISSED_TOKENS:
        return None
    return (
        f"Only {counts.cached} of this conversation's {counts.input} prompt tokens were reused. "
        "Its beginning changed, or its cache was lost."
    )
