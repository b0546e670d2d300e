"""All that a worker's runner is told of the fleet, whose state it never sees."""

from collections.abc import Awaitable, Callable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llamasup.plan.fleet import ModelSpec
from llamasup.plan.memory.layout import Layout
from llamasup.plan.memory.sizing import Sizing
from llamasup.supervisor.rules.restarts import Restarts


@dataclass(frozen=True)
class Assignment:
    """What to run."""

    model: ModelSpec
    replica: int
    layout: Layout
    sizing: Sizing  # the one that it was laid out by
    cache_ram: int
    is_first_load: bool  # Its deployment has not served yet.
    restarts: Restarts
    # This is called just before the process starts, and returns where it saves conversations.
    open_prompt_folder: Callable[[], Awaitable[Path | None]]


class Use(Protocol):
    """How the fleet is using the worker at this moment. `state.Worker` explains each part."""

    used_at: float

    @property
    def leases(self) -> Sized: ...

    @property
    def is_idle(self) -> bool: ...

    @property
    def is_superseded(self) -> bool: ...
