"""What a dialect has to say of itself. A dialect is a family of routes that one SDK speaks."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from llamasup.plan.kinds import Kind

Json = dict[str, Any]

# llama-server ends a stream that fails in one of these ways, by its version and the route.
_ERROR_EVENT = re.compile(rb'^(data: \{"error":|error:|event: error$)', re.MULTILINE)


class Role(Enum):
    """What a route is for, where the proxy has to treat it specially."""

    SLOTS = auto()  # Monitors poll it, which must neither load a model nor keep one loaded.
    SLOT_ACTION = auto()
    ADAPTERS = auto()  # What a client sets here holds for all workers of the model.
    RESUME = auto()  # Only the worker that has the stream can answer.
    LOOKUP = auto()  # Its body lists the ids of resumable streams.
    CONTROL = auto()  # It steers the running answer whose id is in its body.
    FEED = auto()  # It never ends, so it is no work that anything should wait for.
    FETCH = auto()  # It makes a request elsewhere, so even a GET may have an effect.


@dataclass(frozen=True)
class Unsupported:
    """A field of the API that llama-server takes, and does nothing for."""

    name: str  # `Fields` has it too.
    advice: str
    is_refused: bool = True  # Otherwise it is only a hint, and the answer says that it was ignored.
    is_asked_by: Callable[[Any], object] = bool
    part: str = ""  # if only this part of it is meant


class StreamRewriter(Protocol):
    """Makes a client's events from one stream of a worker."""

    def event(self, event: Json) -> Iterator[Json]: ...

    def ping(self) -> Json: ...

    def end(self) -> Json: ...


@dataclass(frozen=True)
class Translation:
    """The request that a worker gets in place of one whose dialect it does not speak.

    `answer` and `stream` rewrite what comes back, or raise ValueError to say why they cannot.
    """

    path: str
    body: Json
    answer: Callable[[Json], Json]
    stream: StreamRewriter | None = None
    ignored: dict[str, str] = field(default_factory=dict)  # the reason, by the field's name
    wants_thinking: bool = False


@dataclass(frozen=True)
class Route:
    path: str
    kind: Kind | None = None  # the kind of model that it computes with, in a slot
    is_pure: bool = False  # Posting twice does no more than posting once.
    role: Role | None = None
    takes_prompts: bool = False  # Its `prompt` may be a list of several.
    texts: tuple[str, ...] = ()  # the fields whose text has to fit the context
    unsupported: tuple[Unsupported, ...] = ()
    foreign_tool: Callable[[Json], bool] | None = None  # Only routes that take tools have this.
    system: str = ""  # the field for a system prompt: "messages", or one of its own
    is_for_admins: bool = False  # It shows or changes what other callers have.
    is_posted_by_admins: bool = False  # Reading is for all.
    uses_a_slot: bool = False  # though it has no `kind`
    translate: Callable[[bytes], Translation] | None = None  # It raises ValueError for a bad body.


@dataclass(frozen=True)
class ChunkFormat:
    """How to compare a stream's events with those of its replay."""

    substance: Callable[[Json], object]  # what was generated, without ids and timings
    ids: Callable[[Json], Iterator[tuple[Json, str]]]  # each random one's object and key
    lane: Callable[[Json], object] = lambda _: None  # One lane's events keep their order.


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    error: Callable[[int, str, Json], Json]  # from a status, a message and further details
    ending: re.Pattern[bytes]  # Generated text cannot match it, since that is JSON-escaped.
    chunks: ChunkFormat
    ping: bytes = b":\n\n"
    has_extra_params: bool = False  # llama-server merges that object's fields over the others.
    # If this lists any, llama-server reads all other fields only from "extra_params".
    plain_fields: tuple[str, ...] = ()
    error_event: bytes = b"data: %b\n\n"
    stream_type: bytes = b"text/event-stream"
    separator: bytes = b"\n\n"  # Each event of a stream ends with it.

    def ends(self, events: bytes) -> bool:
        """Whether the last of these events ends a stream, be it well or with an error."""
        last = events.rstrip().rpartition(b"\n\n")[2]
        return bool(self.ending.search(last) or _ERROR_EVENT.search(last))
