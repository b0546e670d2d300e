"""Keeping keys' prompts apart in a llama-server that cannot do that itself.

Such a server reuses a slot's prompt for whoever comes next. So each request is sent to a slot of
our choice, and is told to reuse nothing if another owner's prompt may be there.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Slot:
    owners: set[bytes] = field(default_factory=set)  # whose prompts it may hold
    marks: frozenset[int] = frozenset()  # of the last request that was sent to it
    used_at: float = 0
    claims: int = 0  # the open ones
    sole_claim: "Claim | None" = None  # No other has been open since this one began.


@dataclass(eq=False)
class Claim:
    """One attempt's use of slots. `release` must follow."""

    owner: bytes
    fields: dict[str, object]  # to be added to the request
    slots: list[_Slot]  # those that it may run in

    def release(self, *, answered: bool) -> None:
        """Only an answer shows that the slot's earlier prompt is gone."""
        for slot in self.slots:
            slot.claims -= 1
            if answered and slot.sole_claim is self and "id_slot" in self.fields:
                slot.owners = {self.owner}
            slot.sole_claim = None


class SlotOwners:
    """One worker's account of whose prompts its slots may hold."""

    def __init__(self, owners: Iterable[bytes], *, has_ram_cache: bool) -> None:
        """A RAM cache can put any earlier prompt into any slot."""
        self.owners = set(owners)  # those of its config, and any that came later
        self._has_ram_cache = has_ram_cache
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)

    def claim_one(
        self, owner: bytes, slot_count: int, marks: Iterable[int], id_slot: int | None
    ) -> Claim:
        """Claim for a request that takes one slot. `id_slot` is its client's choice."""
        if self._has_ram_cache or self.owners == {owner}:
            return self.claim_any(owner, slot_count)
        own_marks = frozenset(marks)

        def rank(number: int) -> tuple[bool, int, bool, bool, float]:
            slot = self._slots[number]
            is_restored = slot.owners == {owner} and not slot.marks
            shared = len(slot.marks & own_marks)
            return not slot.claims, shared, is_restored, not slot.owners, -slot.used_at

        number = max(range(slot_count), key=rank) if id_slot is None else id_slot % slot_count
        slot = self._slots[number]
        slot.marks, slot.used_at = own_marks, time.monotonic()
        return self._claim(owner, [slot], {"id_slot": number})

    def claim_any(self, owner: bytes, slot_count: int) -> Claim:
        """Claim for a request whose slots the server chooses."""
        return self._claim(owner, [self._slots[number] for number in range(slot_count)], {})

    def sole_owner(self, number: int) -> bytes | None:
        owners = self._slots[number].owners
        return next(iter(owners)) if len(owners) == 1 else None

    def note_restored(self, number: int, owner: bytes) -> None:
        self._slots[number].owners.add(owner)

    def _claim(self, owner: bytes, slots: list[_Slot], fields: dict[str, object]) -> Claim:
        self.owners.add(owner)
        claim = Claim(owner, fields, slots)
        for slot in slots:
            slot.owners.add(owner)
            slot.sole_claim = None if slot.claims else claim
            slot.claims += 1
        if any(len(slot.owners) > 1 for slot in slots):
            fields["cache_prompt"] = False
        return claim
