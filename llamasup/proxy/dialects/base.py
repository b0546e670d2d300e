"""What a dialect has to say of itself. A dialect is a family of routes that one SDK speaks."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from llamasup.spec.kinds import Kind

Json = dict[str, Any]

# llama-server ends a stream that fails in one of these ways, by its version and the route.
_ERROR_EVENT = re.compile(rb'^(data: \{"error":|error:|event: error$)', re.MULTILINE)


class Role(Enum):
    """What a route is for, where the proxy has to treat it specially."""

    SLOTS = auto()  # Monitors poll it, which must neither load a model nor keep one loaded.
    SLOT_ACTION = auto()
    ADAPTERS = auto()  # What a client sets here holds for all workers of the model.
    RESUME = auto()  # Only the worker that has the stream can answer.
    FEED = auto()  # It never ends, so it is no work that anything should wait for.
    FETCH = auto()  # It makes a request elsewhere, so even a GET may have an effect.


@dataclass(frozen=True)
class Route:
    path: str
    kind: Kind | None = None  # the kind of model that it computes with, in a slot
    is_pure: bool = False  # Posting twice does no more than posting once.
    role: Role | None = None
    takes_prompts: bool = False  # Its `prompt` may be a list of several.
    texts: tuple[str, ...] = ()  # the fields whose text has to fit the context


@dataclass(frozen=True)
class ChunkFormat:
    """How to compare a stream's events with those of its replay."""

    lane: Callable[[Json], object]  # Events of one lane come in the same order each time.
    substance: Callable[[Json], object]  # what was generated, without ids and timings
    ids: Callable[[Json], Iterator[tuple[object, Json, str]]]  # a name, an object and its key


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    error: Callable[[int, str], Json]  # from a status and a message
    ending: re.Pattern[bytes]  # Generated text cannot match it, since that is JSON-escaped.
    chunks: ChunkFormat | None = None  # Without one, its streams are not replayed.
    error_event: bytes = b"data: %b\n\n"

    def ends(self, events: bytes) -> bool:
        """Whether the last of these events ends a stream, be it well or with an error."""
        last = events.rstrip().rpartition(b"\n\n")[2]
        return bool(self.ending.search(last) or _ERROR_EVENT.search(last))
