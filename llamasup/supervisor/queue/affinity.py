"""Remembering which replica has a request's prefix in its cache."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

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

    def holder(self, hint: Hint) -> int | None:
        """Return the replica that last had the longest of these prefixes."""
        return next((self._holders[mark] for mark in hint.marks if mark in self._holders), None)

    def remember(self, hint: Hint, replica: int) -> None:
        for mark in hint.marks:
            self._holders[mark] = replica
            self._holders.move_to_end(mark)
        while len(self._holders) > MAX_MARKS:
            self._holders.popitem(last=False)

    def last_turn(self, replica: int) -> int:
        """Of equally busy replicas, the one with the lowest number gets a new conversation."""
        return self._last_turn.get(replica, -1)

    def note_turn(self, replica: int) -> None:
        self._last_turn[replica] = next(self._turns)
