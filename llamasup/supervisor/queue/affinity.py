"""Which replica gets a request: the one that has its prefix in the cache, or the least busy."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamasup.supervisor.state import Deployment, Replica, Worker

MAX_MARKS = 16384


@dataclass(frozen=True)
class Hint:
    marks: tuple[int, ...] = ()  # digests of what the request starts with, the longest first
    binding: bool = False  # Only the replica that knows a mark can answer.


NO_HINT = Hint()


class Affinity:
    """One model's memory of where its conversations ran.

    It goes by a replica's index, as saved prompt caches do, so it holds across loads.
    """

    def __init__(self) -> None:
        self._holders: OrderedDict[int, int] = OrderedDict()
        self._turns = itertools.count()
        self._last_turn: dict[int, int] = {}

    def choose(
        self, hint: Hint, deployment: "Deployment", choices: Sequence["Worker"], may_move: bool
    ) -> "Worker | None":
        """Return one of the choices, or None if the request should wait for another worker."""
        replicas = deployment.replicas
        if len(replicas) == 1:
            return choices[0]
        index = next((self._holders[mark] for mark in hint.marks if mark in self._holders), None)
        holder = replicas[index] if index is not None and index < len(replicas) else None
        if holder and holder.worker and holder.worker in choices:
            chosen = holder.worker
        elif holder and _is_worth_waiting_for(holder) and (hint.binding or not may_move):
            return None
        else:
            chosen = min(choices, key=self._load)
            self._last_turn[chosen.replica.index] = next(self._turns)
        for mark in hint.marks:
            self._holders[mark] = chosen.replica.index
            self._holders.move_to_end(mark)
        while len(self._holders) > MAX_MARKS:
            self._holders.popitem(last=False)
        return chosen

    def _load(self, worker: "Worker") -> tuple[float, int]:
        share = len(worker.leases) / worker.runner.slots
        return share, self._last_turn.get(worker.replica.index, -1)


def _is_worth_waiting_for(replica: "Replica") -> bool:
    return not (replica.is_down or (replica.worker and replica.worker.runner.obstacle))
