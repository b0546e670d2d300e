"""Giving the room in a budget to the models that wait for it, the longest waiting first."""

import asyncio
import time
from collections.abc import Collection

from llamasup.checks.budget import Budget, Resident, total
from llamasup.checks.needs import Memory, keeps_prompts
from llamasup.config.plan import ModelPlan
from llamasup.events import State
from llamasup.supervisor import model as models
from llamasup.supervisor.model import Model


class Scheduler:
    def __init__(self, everyone: Collection[Model], budget: Budget, max_wait: float) -> None:
        self.budget = budget
        self.max_wait = max_wait
        self._everyone = everyone
        self._is_quiet = True  # nothing waits or moves, so a request's end changes nothing
        self._soon: asyncio.Handle | None = None
        self._deadline: asyncio.TimerHandle | None = None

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

    def cache_size(self, model: Model, plan: ModelPlan, held: Memory) -> int:
        """For each of the plan's workers, with `held` taken, the plan's own needs included."""
        others = [
            (other.needs, _caches(other.plan))
            for other in self._everyone
            if other is not model and not other.holds
        ]
        return self.budget.cache_size(held, _caches(plan), others)

    def _decide(self) -> None:
        self.close()
        self._soon = None
        now = time.monotonic()
        wanted = sorted(
            (since, index, model)
            for index, model in enumerate(self._everyone)
            if (since := model.wanted_since) is not None
        )
        giving_way: Collection[Model] = ()
        for since, _, model in wanted:
            if (claimed := self._serve(model, now - since)) is not None:
                giving_way = claimed
                break  # those behind it would take the room that is being made
        for model in self._everyone:
            model.give_way(model in giving_way)
        over_a_limit = self._trim()
        moving = any(model.state is State.LOADING for model in self._everyone)
        self._is_quiet = not (wanted or moving or over_a_limit)
        limits = self.max_wait, self.max_wait + models.DRAIN_SECONDS
        moments = [since + limit for since, *_ in wanted for limit in limits if since + limit > now]
        if moments:
            self._deadline = asyncio.get_running_loop().call_later(min(moments) - now, self.wake)

    def _serve(self, model: Model, waited: float) -> Collection[Model] | None:
        """Load it, or make room. While room is being made, return those that must give way."""
        residents, needs = self._residents(), model.needs
        pinned = total(one.holds for one in residents if one.pinned)
        if refusal := self.budget.refusal(needs, pinned):
            model.turn_away(refusal)
            return None
        victims = {residents[one]: one for one in self.budget.victims(needs, list(residents))}
        if any(victim.busy for victim in victims.values()):
            if waited >= self.max_wait + models.DRAIN_SECONDS:
                names = ", ".join(one.name for one in victims.values() if one.busy)
                model.turn_away(f"Requests to {names} held its memory for {waited:.0f} s.")
            elif waited >= self.max_wait:
                return victims
            return None
        for victim in victims:
            victim.begin_unload(f"to make room for {model.plan.name}")
        held = self.held() + needs
        leaving = any(other.state is State.UNLOADING for other in self._everyone)
        if leaving and self.budget.shortages(held):
            return ()
        model.begin_load(self.cache_size(model, model.next_plan, held))
        return None

    def _trim(self) -> bool:
        """After a lower limit, or a load that took more than its estimate. Whether more is due."""
        strict, residents = Budget(self.budget.limits, {}), self._residents()
        over = strict.shortages(total(one.holds for one in residents))
        if any(model.state is State.LOADING for model in self._everyone):
            return bool(over)
        for one in strict.victims(Memory(dict.fromkeys(over, 0)), list(residents)):
            residents[one].begin_unload("to keep within the limits")
        return bool(over)

    def _residents(self) -> dict[Resident, Model]:
        return {
            Resident(
                model.plan.name,
                model.holds,
                model.last_used,
                busy=model.is_busy,
                draining=model.state is State.DRAINING,
                pinned=model.plan.policy.pinned,
            ): model
            for model in self._everyone
            if model.is_loaded or model.state is State.LOADING
        }


def _caches(plan: ModelPlan) -> int:
    return sum(map(keeps_prompts, plan.replicas))
