"""The one place where a request waits: for a load, a restart, a swap or a free slot.

A request is bound to a worker last, when it gets its lease. So one whose worker dies simply
returns to the front, and goes to whichever worker is free first. All others take turns, in the
order that `fairness` gives.

A request that was present at two deaths is quarantined: it gets a worker to itself, so that a
third death is known to be its own. After each such run, all others who wait go first.
"""

import asyncio
import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llamasup.errors import LlamasupError, ServerError
from llamasup.plan.keys import Priority
from llamasup.supervisor.queue.affinity import NO_HINT, Affinity, Hint
from llamasup.supervisor.queue.fairness import Caller, FairShare

if TYPE_CHECKING:
    from llamasup.supervisor.state import Deployment, Worker

QUARANTINE_DEATHS = 2
SHUTTING_DOWN = "The server is shutting down."

_next_place = itertools.count().__next__


class Unavailable(LlamasupError):
    """The model cannot take this request. `diagnosis` has more than a client may be told."""

    def __init__(self, message: str, diagnosis: ServerError | None = None) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis


@dataclass(eq=False)
class Ticket:
    """One request, from its arrival to its last byte. While it has a `worker`, it is a lease."""

    slots: int = 0  # how many of a worker's slots it takes
    is_read_only: bool = True  # It changes nothing, so it may join a quarantined request.
    counts_as_use: bool = True  # It keeps its model from idling.
    size: int = 0  # of its body
    hint: Hint = NO_HINT
    caller: Caller = field(default_factory=Caller)
    id_slot: int | None = None  # the slot that it names
    items: int = 1  # its prompts or inputs; the worker lets other requests in between them

    arrived: float = 0
    place: int = field(default_factory=_next_place)
    deaths: int = 0  # of the workers that it was running on
    worker: "Worker | None" = None
    error: Unavailable | None = None  # why it was rejected, or lost its lease
    has_lagged: bool = False  # The worker got ahead of its client, and may well have finished.
    stalled_since: float | None = None  # Only its client keeps it from going on.
    on_revoked: Callable[[], None] | None = None
    _decided: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_quarantined(self) -> bool:
        return self.deaths >= QUARANTINE_DEATHS and not self.is_read_only

    @property
    def holds_slots(self) -> int:
        return 0 if self.has_lagged else self.slots

    async def lease(self) -> "Worker":
        """Wait for a worker, or raise `Unavailable`."""
        await self._decided.wait()
        if self.error:
            raise self.error
        assert self.worker is not None
        return self.worker


class RequestQueue:
    """One model's requests."""

    def __init__(self) -> None:
        self.tickets: set[Ticket] = set()  # waiting or leased
        self.waiting: list[Ticket] = []  # by their place
        self.size = 0  # of all their bodies
        self._affinity = Affinity()
        self._shares = FairShare()
        self._in_slots: set[Ticket] = set()  # the leases that take slots
        self._charged_at = 0.0

    def add(self, ticket: Ticket) -> None:
        self._charge()
        self.tickets.add(ticket)
        self.size += ticket.size
        self._enqueue(ticket)

    def put_back(self, ticket: Ticket) -> None:
        """End a lease, and let the request wait again."""
        self._charge()
        self._end_lease(ticket)
        self._enqueue(ticket)

    def remove(self, ticket: Ticket, error: Unavailable | None = None) -> None:
        if ticket not in self.tickets:
            return
        self._charge()
        self.tickets.remove(ticket)
        self.size -= ticket.size
        if ticket.worker is None:
            self.waiting.remove(ticket)
        else:
            self._end_lease(ticket)
            if ticket.is_quarantined:
                self._send_quarantine_to_the_back()
        ticket.error = error
        ticket._decided.set()

    def first_place_of(self, caller: Caller) -> float:
        return next((one.place for one in self.waiting if one.caller is caller), math.inf)

    def reject_waiting(self, reason: str, diagnosis: ServerError | None = None) -> None:
        for ticket in list(self.waiting):
            self.remove(ticket, Unavailable(reason, diagnosis))

    def counts(self) -> tuple[int, int]:
        """Return how many requests run and how many wait, here or at a worker."""
        leased = {ticket.worker for ticket in self.tickets if ticket.worker}
        waiting = len(self.waiting) + sum(
            max(sum(bool(one.holds_slots) for one in worker.leases) - worker.runner.slots, 0)
            for worker in leased
        )
        return len(self.tickets) - waiting, waiting

    def dispatch(self, deployment: "Deployment") -> None:
        """Give a lease to each request that can have one."""
        self._charge()
        workers = [worker for worker in deployment.workers if worker.takes_requests]
        if len(workers) > 1:
            # A free slot goes to a conversation that has its cache there, if one waits.
            self._scan(deployment, workers, may_move=False)
        if workers:
            self._scan(deployment, workers, may_move=True)

    def _scan(self, deployment: "Deployment", workers: list["Worker"], *, may_move: bool) -> None:
        free = {one: _free_slots(one) for one in workers if not _runs_quarantined(one)}
        if not _has_any_room(free) and all(one.slots and not one.deaths for one in self.waiting):
            return  # Each arrival in a burst would otherwise sort all who came before it.
        is_isolating = len(free) < len(workers)
        for ticket in self._in_turn(free):
            if not deployment.admits(ticket):
                continue
            if ticket.is_quarantined:
                if is_isolating:
                    continue
                # This worker is kept from all later requests, so that it falls idle.
                is_isolating, worker = True, min(free, key=_active_leases)
                del free[worker]
                if not _active_leases(worker):
                    self._grant(ticket, worker)
                continue
            if not ticket.slots:
                choices = workers if ticket.is_read_only else list(free)
            else:
                choices = [one for one in free if _has_room_for(ticket, one, free[one])]
            if choices and (
                chosen := self._affinity.choose(ticket.hint, deployment, choices, may_move)
            ):
                self._grant(ticket, chosen)
                if chosen in free:
                    free[chosen] -= ticket.slots

    def _in_turn(self, free: dict["Worker", int]) -> Iterator[Ticket]:
        """Yield those that may be next. A quarantined one keeps its place among the others."""
        groups = itertools.groupby(list(self.waiting), lambda one: one.is_quarantined)
        for _, group in groups:
            contenders = []
            for ticket in group:
                if ticket.slots and not ticket.deaths:
                    contenders.append(ticket)
                elif not (ticket.deaths and ticket.slots and ticket.caller.is_at_its_limit):
                    yield ticket
            turns = self._shares.in_turn(contenders, self._in_slots)
            yield from itertools.takewhile(lambda one: self._is_a_slot_left(one, free), turns)

    def _is_a_slot_left(self, ticket: Ticket, free: dict["Worker", int]) -> bool:
        if ticket.caller.priority is not Priority.LOW or self._shares.is_overdue(Priority.LOW):
            return _has_any_room(free)
        # It leaves one free, so that others need not wait at all.
        slots = sum(worker.runner.slots for worker in free)
        return bool(free) and sum(max(count, 0) for count in free.values()) > min(
            ticket.slots, slots - 1
        )

    def _charge(self) -> None:
        """Charge for the slots that were held since the last change, if anyone waited for them."""
        before, self._charged_at = self._charged_at, asyncio.get_running_loop().time()
        for ticket in self._in_slots if self.waiting else ():
            assert ticket.worker is not None
            slots = min(max(ticket.slots, ticket.items), ticket.worker.runner.slots)
            self._shares.charge(ticket.caller, slots * (self._charged_at - before))

    def _enqueue(self, ticket: Ticket) -> None:
        ticket._decided.clear()
        bisect.insort(self.waiting, ticket, key=lambda one: one.place)

    def _grant(self, ticket: Ticket, worker: "Worker") -> None:
        self.waiting.remove(ticket)
        worker.leases.add(ticket)
        ticket.worker = worker
        if ticket.slots:
            self._in_slots.add(ticket)
            ticket.caller.running += 1
        ticket._decided.set()

    def _end_lease(self, ticket: Ticket) -> None:
        assert ticket.worker is not None
        ticket.worker.leases.remove(ticket)
        if ticket.slots:
            self._in_slots.remove(ticket)
            ticket.caller.running -= 1
        ticket.worker, ticket.has_lagged, ticket.stalled_since = None, False, None

    def _send_quarantine_to_the_back(self) -> None:
        for ticket in self.waiting:
            if ticket.is_quarantined:
                ticket.place = _next_place()
        self.waiting.sort(key=lambda one: one.place)


def _free_slots(worker: "Worker") -> int:
    return worker.runner.slots - sum(one.holds_slots for one in worker.leases)


def _has_any_room(free: dict["Worker", int]) -> bool:
    return any(count > 0 or _is_filled_by_lists(one) for one, count in free.items())


def _is_filled_by_lists(worker: "Worker") -> bool:
    """Whether it has more prompts or inputs than slots, since some request has a list of them."""
    busy = [one for one in worker.leases if one.holds_slots]
    wanted = sum(max(one.slots, one.items) for one in busy)
    return wanted > worker.runner.slots and any(one.items > 1 for one in busy)


def _has_room_for(ticket: Ticket, worker: "Worker", free: int) -> bool:
    if ticket.id_slot is not None:
        # It would only wait at the worker, and keep a slot from others meanwhile.
        named = (one.id_slot for one in worker.leases if one.id_slot is not None)
        if any((other - ticket.id_slot) % worker.runner.slots == 0 for other in named):
            return False
    # One request with hundreds of prompts must not shut every other caller out until it ends.
    return free > 0 or (
        _is_filled_by_lists(worker)
        and ticket.caller.priority is not Priority.LOW
        and not any(one.slots and one.caller is ticket.caller for one in worker.leases)
    )


def _active_leases(worker: "Worker") -> int:
    return sum(not ticket.is_read_only for ticket in worker.leases)


def _runs_quarantined(worker: "Worker") -> bool:
    return any(ticket.is_quarantined for ticket in worker.leases)
