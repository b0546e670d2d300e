"""The tokens and the timings that an answer reports, in whichever dialect.

Generated text cannot be mistaken for them, since its quotes are escaped.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from llamasup.proxy.fields import Fields

MIN_MISSED_TOKENS = 256  # Reading fewer again is not felt.
_OBJECT_BYTES = 400  # The numbers that we want lie this close to their object's start.
_NUMBER = re.compile(rb'"(\w+)":(\d+(?:\.\d+)?)')
_ANSWER_MARKS = (b'"assistant"', b'"function_call"')


class Counts(NamedTuple):
    input: int | None = None
    cached: int | None = None
    output: int | None = None
    generating_seconds: float | None = None


def read_counts(opening: bytes, ending: Iterable[bytes]) -> Counts:
    pieces = [opening, *ending]
    if "predicted_n" in (found := _last(b'"timings":{', pieces)):
        cached = int(found.get("cache_n", 0))
        seconds = found.get("predicted_ms", 0) / 1000
        prompt = cached + int(found.get("prompt_n", 0))
        return Counts(prompt, cached, int(found["predicted_n"]), seconds)
    found = _last(b'"usage":{', [opening]) | _last(b'"usage":{', pieces)
    numbers = {name: int(value) for name, value in found.items()}
    # Only Messages leaves the cached tokens out of its input.
    apart = numbers.get("cache_read_input_tokens")
    tokens = numbers.get("prompt_tokens", numbers.get("input_tokens"))
    return Counts(
        tokens if tokens is None else tokens + (apart or 0),
        numbers.get("cached_tokens", apart),
        numbers.get("completion_tokens", numbers.get("output_tokens")),
    )


def cache_note(counts: Counts, fields: Fields, body_bytes: int) -> str | None:
    """Say so if most of what a conversation's earlier turns had left was read again."""
    if counts.input is None or counts.cached is None:
        return None
    if counts.cached >= counts.input / 2 or counts.input - counts.cached < MIN_MISSED_TOKENS:
        return None
    turns = bytes(max(fields.messages, fields.input, key=len))
    if (last_answer := max(map(turns.rfind, _ANSWER_MARKS))) < 0:
        return None
    earlier = counts.input * (1 - (len(turns) - last_answer) / body_bytes)
    if counts.cached >= earlier / 2 or earlier - counts.cached < MIN_MISSED_TOKENS:
        return None
    return (
        f"Only {counts.cached} of this conversation's {counts.input} prompt tokens were reused. "
        "Its beginning changed, or its cache was lost."
    )


def _last(name: bytes, pieces: list[bytes]) -> dict[str, float]:
    for piece in reversed(pieces):
        if (start := piece.rfind(name)) >= 0:
            numbers = _NUMBER.findall(piece, start, start + _OBJECT_BYTES)
            return {key.decode(): float(value) for key, value in numbers}
    return {}
