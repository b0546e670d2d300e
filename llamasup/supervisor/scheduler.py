"""Giving the room in a budget to the models that wait for it, the longest waiting first."""

import asyncio
import time
from collections.abc import Collection

from llamasup.events import State
from llamasup.spec.budget import MODELS, Budget, Resident, total
from llamasup.spec.fleet import FleetSpec, ModelSpec
from llamasup.spec.needs import Memory
from llamasup.supervisor import model as models
from llamasup.supervisor.model import Model


class Scheduler:
    def __init__(self, everyone: Collection[Model], spec: FleetSpec) -> None:
        self.spec = spec
        self.capacity: dict[str, int] = {}
        self.is_reloading = False  # some models still hold what an earlier plan gave them
        self._everyone = everyone
        self._is_quiet = True  # nothing waits or moves, so a request's end changes nothing
        self._soon: asyncio.Handle | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def budget(self) -> Budget:
        return Budget(self.spec.limits, self.capacity)

    def notice(self, model: Model) -> None:
        if not self._is_quiet or model.wanted_since is not None:
            self.wake()

    def wake(self) -> None:
        self._soon = self._soon or asyncio.get_running_loop().call_soon(self._decide)

    def close(self) -> None:
        for handle in (self._soon, self._deadline):
            if handle:
                handle.cancel()

    def held(self, *, without: Model | None = None) -> Memory:
        return total(model.holds for model in self._everyone if model is not without)

    def cache_size(self, model: Model, spec: ModelSpec, held: Memory) -> int:
        """For each of the plan's workers, with `held` taken, the plan's own needs included."""
        others = [
            (other.needs, other.spec.caches)
            for other in self._everyone
            if other is not model and not other.holds
        ]
        size = self.budget.cache_size(held, spec.caches, others)
        most = self.spec.pinned_cache_limit() / 2 if spec.policy.pinned else size
        return int(max(min(size, most), 0))

    def _decide(self) -> None:
        self.close()
        self._soon = None
        now, max_wait = time.monotonic(), self.spec.settings.max_wait
        wanted = sorted(
            (since, index, model)
            for index, model in enumerate(self._everyone)
            if (since := model.wanted_since) is not None
        )
        claim: tuple[Model, Collection[Model]] | None = None
        for since, _, model in wanted:
            if claim:
                self._load_beside(*claim, model)
            elif (giving_way := self._serve(model, now - since)) is not None:
                claim = model, giving_way
        for model in self._everyone:
            model.give_way(claim is not None and model in claim[1])
        over_a_limit = self._trim()
        moving = any(model.state is State.LOADING for model in self._everyone)
        self._is_quiet = not (wanted or moving or over_a_limit)
        limits = max_wait, max_wait + models.DRAIN_SECONDS
        moments = [since + limit for since, *_ in wanted for limit in limits if since + limit > now]
        if moments:
            self._deadline = asyncio.get_running_loop().call_later(min(moments) - now, self.wake)

    def _serve(self, model: Model, waited: float) -> Collection[Model] | None:
        """Load it, or make room. While room is being made, return those that must give way."""
        budget, residents, needs = self.budget, self._residents(), model.needs
        overdue = waited - self.spec.settings.max_wait
        if refusal := budget.refusal(needs, total(one.holds for one in residents if one.pinned)):
            may_pass = self.is_reloading and model.next_plan is model.spec
            if not may_pass or overdue >= models.DRAIN_SECONDS:
                model.turn_away(refusal)
            return None
        victims = {residents[one]: one for one in budget.victims(needs, list(residents))}
        is_blocked = any(one.busy for one in victims.values())
        if not is_blocked:
            for victim in victims:
                victim.begin_unload(f"to make room for {model.spec.name}")
            held, staying = self.held(), total(one.holds for one in self._residents())
            if held == staying or not budget.shortages(held + needs):
                model.begin_load(self.cache_size(model, model.next_plan, held + needs))
                return None
        if overdue >= models.DRAIN_SECONDS:
            names = ", ".join(one.name for one in victims.values() if one.busy) or "retired workers"
            model.turn_away(f"Requests to {names} held its memory for {waited:.0f} s.")
            return None
        return victims if overdue >= 0 or not is_blocked else None

    def _load_beside(self, first: Model, giving_way: Collection[Model], model: Model) -> None:
        """Only if it takes none of the room that is being made for the first."""
        staying = (
            other.holds
            for other in self._everyone
            if other not in giving_way and other.state is not State.UNLOADING
        )
        held = (self.held() | total([*staying, first.needs])) + model.needs
        if not self.budget.shortages(held) & model.needs.keys():
            model.begin_load(self.cache_size(model, model.next_plan, held))

    def _trim(self) -> bool:
        """After a lower limit, or a load that took more than its estimate. Whether more is due."""
        strict, residents = Budget(self.budget.limits, {}), self._residents()
        over = strict.shortages(total(one.holds for one in residents))
        if self.is_reloading or any(model.state is State.LOADING for model in self._everyone):
            return bool(over)
        for one in strict.victims(Memory(dict.fromkeys(over, 0)), list(residents)):
            residents[one].begin_unload("to keep within the limits")
        return bool(over)

    def _residents(self) -> dict[Resident, Model]:
        """Without the workers that are on their way out."""
        return {
            Resident(
                model.spec.name,
                total([*(replica.holds for replica in model.replicas), Memory({MODELS: 1})]),
                model.last_used,
                busy=model.is_busy,
                draining=model.state is State.DRAINING,
                pinned=model.spec.policy.pinned,
            ): model
            for model in self._everyone
            if model.is_loaded or model.state is State.LOADING
        }
