"""What the parts report while they work. Each event is a frozen record for one callback."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from llamasup.placement import Placement
from llamasup.request_record import RequestRecord
from llamasup.safe_text import printable, without_passwords


class Level(IntEnum):
    """Numbered as llama-server's --verbosity is."""

    ERROR = 1
    WARNING = 2
    INFO = 3
    DEBUG = 5


class State(StrEnum):
    """Where a model stands."""

    UNLOADED = "unloaded"
    WAITING = "waiting"  # for memory, or for another model to give way
    LOADING = "loading"
    READY = "ready"
    RESTARTING = "restarting"
    DRAINING = "draining"  # it finishes its requests, and new ones wait
    UNLOADING = "unloading"
    FAILED = "failed"


class Cause(StrEnum):
    """The kind of a worker's death."""

    CRASH = "crash"
    HANG = "hang"
    KILLED = "killed"
    OUT_OF_MEMORY = "out_of_memory"


@dataclass(frozen=True)
class Event:
    """The base of all events. `model` is the name of the one that it concerns, if any."""

    model: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Progress(Event):
    """How far a long task has come, from 0 to 1."""

    task: str
    fraction: float


@dataclass(frozen=True)
class Notice(Event):
    """Something that llamasup has to say."""

    text: str
    level: Level = Level.INFO

    def __post_init__(self) -> None:
        # It may quote a client, a file or a library, and every listener would have to clean it.
        object.__setattr__(self, "text", printable(without_passwords(self.text)))


@dataclass(frozen=True)
class WorkerLine(Event):
    """A line of llama-server's log."""

    text: str
    level: Level


@dataclass(frozen=True, kw_only=True)
class StateChanged(Notice):
    state: State
    previous: State


@dataclass(frozen=True, kw_only=True)
class WorkerReady(Notice):
    pid: int
    device: str
    seconds: float  # since its start
    placement: Placement | None = field(default=None, hash=False)  # llamasup always gives one.


@dataclass(frozen=True, kw_only=True)
class WorkerDied(Notice):
    """`text` is the diagnosis."""

    pid: int
    cause: Cause


@dataclass(frozen=True)
class RequestEnded(Event):
    record: RequestRecord


Listener = Callable[[Event], None]

# The worker warns of single requests, which Python would print for a host that set up no logging.
logging.getLogger("llamasup.worker").addHandler(logging.NullHandler())


def log_event(event: Event) -> None:
    """The listener for a host program, whose own logging setup decides what is shown."""
    if isinstance(event, Notice | WorkerLine):
        logger = logging.getLogger("llamasup" if isinstance(event, Notice) else "llamasup.worker")
        level = logging.getLevelNamesMapping()[event.level.name]
        logger.log(level, "%s", event.text, extra={"model": event.model})
