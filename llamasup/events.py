"""What the parts report while they work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum


class Level(IntEnum):
    """Numbered as llama-server's --verbosity is."""

    ERROR = 1
    WARNING = 2
    INFO = 3
    DEBUG = 5


@dataclass(frozen=True)
class Notice:
    """Something that llamasup has to say."""

    text: str
    level: Level = Level.INFO


@dataclass(frozen=True)
class Progress:
    """How far a long task has come, from 0 to 1."""

    task: str
    fraction: float


@dataclass(frozen=True)
class WorkerLine:
    """A line of llama-server's log."""

    text: str
    level: Level


Event = Notice | Progress | WorkerLine
Listener = Callable[[Event], None]


def log_event(event: Event) -> None:
    """The listener for a host program, whose own logging setup decides what is shown."""
    if not isinstance(event, Progress):
        logger = logging.getLogger("llamasup" if isinstance(event, Notice) else "llamasup.worker")
        logger.log(logging.getLevelNamesMapping()[event.level.name], "%s", event.text)
