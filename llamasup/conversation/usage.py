"""An answer's counts of tokens, over all of its choices."""

from typing import NamedTuple

from llamasup.conversation.decoding import Json


class Counts(NamedTuple):
    input: int | None = None
    cached: int | None = None
    output: int | None = None
    generating_seconds: float | None = None


def counts_of(usage: Json, timings: Json) -> Counts:
    """A chat's stream may have only timings, and embeddings and transcripts have only a usage."""
    if "predicted_n" in timings:
        cached, seconds = timings.get("cache_n", 0), timings.get("predicted_ms", 0) / 1000
        output = usage.get("completion_tokens", timings["predicted_n"])
        return Counts(cached + timings.get("prompt_n", 0), cached, output, seconds)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return Counts(
        usage.get("prompt_tokens", usage.get("input_tokens")),
        details.get("cached_tokens"),
        usage.get("completion_tokens", usage.get("output_tokens")),
    )


class Tally:
    """A stream reports each choice by itself, and clients keep only the last report."""

    def __init__(self) -> None:
        self._usages: dict[int, Json] = {}
        self._timings: dict[int, Json] = {}

    @property
    def timings(self) -> Json:
        """Those of the first choice, as in an answer that is not streamed."""
        return self._timings[min(self._timings)] if self._timings else {}

    @property
    def usage(self) -> Json:
        first = self._usages[min(self._usages)] if self._usages else {}
        if len(self._usages) < 2:
            return first
        output = sum(one["completion_tokens"] for one in self._usages.values())
        return first | {
            "completion_tokens": output,
            "total_tokens": first["prompt_tokens"] + output,
        }

    @property
    def counts(self) -> Counts:
        counts = counts_of(self.usage, self.timings)
        if len(self._timings) < 2:
            return counts
        return counts._replace(output=sum(one["predicted_n"] for one in self._timings.values()))

    def add(self, index: int, event: Json) -> None:
        """Note the figures of one choice, and make the event's usage the total so far."""
        if timings := event.get("timings"):
            self._timings[index] = timings
        if usage := event.get("usage"):
            self._usages[index] = usage
            event["usage"] = self.usage
