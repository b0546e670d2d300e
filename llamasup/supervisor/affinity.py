"""Which replica gets a request: the one that holds its prefix, or else the least busy."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from llamasup.supervisor.replica import Replica

MAX_MARKS = 16384


@dataclass(frozen=True)
class Hint:
    marks: tuple[int, ...] = ()  # digests of what the request starts with, the longest first
    binding: bool = False  # only the replica that knows a mark can answer


NO_HINT = Hint()


class Affinity:
    """For one set of replicas."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._holders: OrderedDict[int, Replica] = OrderedDict()
        self._turns = itertools.count()
        self._last_turn = dict.fromkeys(replicas, -1)

    def choose(self, hint: Hint) -> Replica:
        if len(self._replicas) == 1:
            return self._replicas[0]
        chosen = min(self._replicas, key=lambda one: (*_load(one), self._last_turn[one]))
        holder = next((self._holders[mark] for mark in hint.marks if mark in self._holders), None)
        if holder and not holder.failure and (hint.binding or _suits(holder, chosen)):
            chosen = holder
        else:
            self._last_turn[chosen] = next(self._turns)
        for mark in hint.marks:
            self._holders[mark] = chosen
            self._holders.move_to_end(mark)
        while len(self._holders) > MAX_MARKS:
            self._holders.popitem(last=False)
        return chosen


def _load(replica: Replica) -> tuple[bool, bool, float]:
    slots = replica.worker.slots if replica.worker else 0
    return bool(replica.failure), not replica.gate.is_serving, replica.users / max(slots, 1)


def _suits(holder: Replica, least_busy: Replica) -> bool:
    """It has a free slot, or waiting would be no shorter elsewhere."""
    return _load(holder) < (False, False, 1) or _load(holder) <= _load(least_busy)
