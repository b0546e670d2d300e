"""The requests that wait for a model to be loaded, in the order of their arrival."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from llamasup.supervisor.affinity import Hint
from llamasup.supervisor.gate import Unavailable
from llamasup.supervisor.replica import Replica


@dataclass(eq=False)
class Waiter:
    hint: Hint
    since: float = field(default_factory=time.monotonic)
    turn: asyncio.Future[Replica] = field(default_factory=asyncio.Future)


class Line:
    def __init__(self) -> None:
        self._waiters: dict[Waiter, None] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def since(self) -> float | None:
        return next((waiter.since for waiter in self._waiters), None)

    def join(self, hint: Hint) -> Waiter:
        waiter = Waiter(hint)
        self._waiters[waiter] = None
        return waiter

    def drop(self, waiter: Waiter) -> Replica | None:
        """For one that gives up: the replica that it had just been given, if any."""
        self._waiters.pop(waiter, None)
        return None if waiter.turn.cancelled() or waiter.turn.exception() else waiter.turn.result()

    def admit(self, assign: Callable[[Hint], Replica]) -> None:
        for waiter in self._take_all():
            waiter.turn.set_result(assign(waiter.hint))

    def refuse(self, reason: str) -> None:
        for waiter in self._take_all():
            waiter.turn.set_exception(Unavailable(reason))

    def _take_all(self) -> list[Waiter]:
        waiters, self._waiters = self._waiters, {}
        return [waiter for waiter in waiters if not waiter.turn.cancelled()]
