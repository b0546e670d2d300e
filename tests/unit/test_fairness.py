"""Who gets the next slot, on a fake clock."""

import asyncio
import random
from collections import Counter

import pytest

from llamasup.plan.keys import Priority
from llamasup.supervisor.queue.fairness import MAX_PASSED_OVER, Caller
from simulation import SLOTS, World, config, model, simulated


def one_model():
    return World(config(model("a", pinned=True)))


def flood(world, caller, count, seconds, name="a"):
    return [asyncio.create_task(world.ask(name, seconds, caller=caller)) for _ in range(count)]


async def wait_of(world, caller):
    began = world.now()
    await world.ask("a", 0.01, caller=caller)
    return world.now() - began - 0.01


@pytest.mark.parametrize("count", [40, 400])
@simulated
async def test_a_short_request_waits_for_one_slot_of_a_flood(count):
    async with one_model() as world:
        batch, other = flood(world, Caller("batch"), count, 1), Caller("other")
        for _ in range(5):
            await asyncio.sleep(1.3)
            assert await wait_of(world, other) <= 1
        await asyncio.gather(*batch)


@simulated
async def test_a_low_key_leaves_a_slot_free_however_many_pass_it():
    async with one_model() as world:
        batch = flood(world, Caller("batch", Priority.LOW), 20, 1)
        for _ in range(3 * MAX_PASSED_OVER):
            await asyncio.sleep(0.3)
            assert await wait_of(world, Caller("other")) < 0.001
        await asyncio.gather(*batch)


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_callers_share_the_time_whatever_their_requests_lengths(seed):
    chance, had = random.Random(seed), Counter()
    lengths = {name: chance.uniform(0.2, 5) for name in "xyz"}

    async def client(caller):
        while world.now() < end:
            await world.ask("a", lengths[caller.identity], caller=caller)
            had[caller.identity] += lengths[caller.identity] * (world.now() < end)

    async with one_model() as world:
        end, callers = world.now() + 150, list(map(Caller, lengths))
        await asyncio.gather(*(client(one) for one in callers for _ in range(chance.randint(3, 9))))
    assert list(had.values()) == pytest.approx([150 * SLOTS / 3] * 3, abs=12)


@pytest.mark.parametrize("lower", [Priority.LOW, Priority.NORMAL])
@simulated
async def test_a_higher_priority_goes_first_but_not_for_ever(lower):
    async with one_model() as world:
        batch = flood(world, Caller("urgent", Priority.HIGH), 60, 1)
        await asyncio.sleep(0.5)
        rounds = MAX_PASSED_OVER / SLOTS
        assert rounds - 1 < await wait_of(world, Caller("other", lower)) < rounds + 1
        await asyncio.gather(*batch)


@simulated
async def test_max_running_holds_across_models_and_holds_up_nobody_else():
    async with World(config(model("a", pinned=True), model("b", pinned=True))) as world:
        began, caller = world.now(), Caller("limited", max_running=1)
        requests = flood(world, caller, 3, 10) + flood(world, caller, 3, 10, "b")
        await asyncio.sleep(1)
        assert await wait_of(world, Caller("other")) < 0.001
        await asyncio.gather(*requests)
        assert world.now() - began == pytest.approx(60, abs=0.1)


@simulated
async def test_a_limited_keys_queue_for_one_model_does_not_starve_its_other_requests():
    async with World(config(model("a", pinned=True), model("b", pinned=True))) as world:
        caller = Caller("limited", max_running=1)
        earlier = flood(world, caller, 2, 10)
        await asyncio.sleep(1)
        other, later = flood(world, caller, 1, 1, "b"), flood(world, caller, 5, 10)
        await asyncio.gather(*earlier, *other)
        assert not any(one.done() for one in later)
        await asyncio.gather(*later)
