"""Sharing a GPU whose free memory changes, on a fake clock."""

import asyncio
import random

import pytest

from llamasup.supervisor.memory.capacity import RELEASE_SECONDS
from simulation import World, config, model, simulated


@simulated
async def test_a_load_waits_until_the_memory_is_really_free():
    async with World(config(model("a", gpu=5), model("b", gpu=5), model("c", gpu=2))) as world:
        world.lag = 4
        await world.ask("a"), await world.ask("c")
        began = world.now()
        await world.ask("b")
        assert (world.loaded(), world.spills) == ("bc", [])
        assert world.lag < world.now() - began < RELEASE_SECONDS


@simulated
async def test_memory_that_never_comes_back_counts_as_another_programs():
    async with World(config(model("a", gpu=5), model("b", gpu=5), model("c", gpu=2))) as world:
        world.lag = 1000
        await world.ask("a"), await world.ask("c")
        await world.ask("b")
        assert (world.loaded(), world.spills) == ("b", ["b"])


@pytest.mark.parametrize("seed", range(20))
@simulated
async def test_what_fits_alone_never_spills(seed):
    """`World` checks that no worker is started into memory that is not free."""
    chance = random.Random(seed)
    models = [model(name, gpu=chance.randint(1, 5)) for name in "abcd"]
    async with World(config(*models, max_wait=chance.choice([0, 3]))) as world:
        world.lag = chance.choice([0, 0.5, 3])
        for _ in range(6):
            # Another program comes or goes, and takes only what is free.
            world.taken = min(chance.randint(0, 3), world.taken + (world.free_on_the_gpu() >> 30))
            asked = []
            for name in chance.choices("abcd", k=6):
                asked.append(asyncio.create_task(world.ask(name, chance.uniform(0, 3))))
                await asyncio.sleep(chance.choice([0, 0.2, 2]))
            if world.processes:
                chance.choice(world.processes).die()
            assert await asyncio.gather(*asked) == [0] * 6
            await asyncio.sleep(5)
        assert world.spills == []
