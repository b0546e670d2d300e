"""Several models on the real server: loading, evicting, fairness and replicas."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

import llamasup
from llamasup import State
from llamasup.supervisor import state
from llamasup.supervisor.rules import eviction
from llamasup.system import machine
from running import MESSAGES, eventually, workers
from tiny_model import write_tiny_adapter, write_tiny_model

ENDLESS = 1_000_000
MIB = 1 << 20


@pytest.fixture
def fleet(tiny, events):
    """Each keyword that holds a table is a model, by default the tiny one."""

    def serve(**keys):
        tables = {name: keys.pop(name) for name in list(keys) if isinstance(keys[name], dict)}
        defaults = {"model": tiny, "threads": 1}
        config = llamasup.Config(defaults=defaults, models=tables, **keys)
        return llamasup.serve(config, on_event=events.append)

    yield serve
    assert workers() == []


async def ask(server, model, messages=MESSAGES):
    return await server.client.chat(messages, model=model, max_tokens=2)


async def status(server, name):
    return next(model for model in (await server.client.status()).models if model.name == name)


async def loaded(server):
    return "".join(model.name for model in (await server.client.status()).models if model.workers)


@contextlib.asynccontextmanager
async def busy(server, model, messages=MESSAGES):
    """A stream that does not end, as nothing reads it."""
    async with server.client.stream_chat(messages, model=model, max_tokens=ENDLESS) as stream:
        yield stream


def states(events, name):
    changes = (event for event in events if isinstance(event, llamasup.StateChanged))
    return [event.state for event in changes if event.model == name]


def reaches(events, name, wanted):
    return eventually(lambda: states(events, name)[-1:] == [wanted])


async def test_models_load_on_demand_and_the_least_recently_used_goes(fleet):
    async with fleet(max_loaded=3, p={"pinned": True}, a={"preload": True}, b={}, c={}) as server:
        assert await loaded(server) == "pa"
        for name, expected in zip("bacb", ["pab", "pab", "pac", "pbc"], strict=True):
            assert (await ask(server, name)).model == name
            assert await loaded(server) == expected
            assert len(workers()) == 3


async def test_a_model_with_a_request_is_never_evicted(fleet, events):
    async with fleet(max_loaded=2, a={}, b={}, c={}) as server, busy(server, "a"):
        await ask(server, "b")
        await ask(server, "c")
        assert await loaded(server) == "ac"


async def test_a_crowd_is_served_model_by_model_within_the_limit(fleet, events):
    async with fleet(max_loaded=1, a={}, b={}, c={}) as server:
        async with busy(server, "a"):
            asking = asyncio.gather(*(ask(server, name) for name in "bc" * 10))
            while (await status(server, "b")).waiting + (await status(server, "c")).waiting < 20:
                await asyncio.sleep(0.01)
        assert [reply.model for reply in await asking] == list("bc" * 10)
    assert [states(events, name).count(State.LOADING) for name in "abc"] == [1, 1, 1]


async def test_a_busy_model_gives_way_after_max_wait(fleet, events):
    async with fleet(max_loaded=1, max_wait="0.2s", a={}, b={}) as server:
        async with busy(server, "a"):
            waiting = asyncio.create_task(ask(server, "b"))
            await reaches(events, "a", State.DRAINING)
            held_back = asyncio.create_task(ask(server, "a"))
            while not (await status(server, "a")).waiting:
                await asyncio.sleep(0.01)
        done, _ = await asyncio.wait([waiting, held_back], return_when="FIRST_COMPLETED")
        assert done == {waiting}
        assert (await held_back).model == "a"


async def test_a_model_serves_on_when_the_one_that_waited_has_left(fleet, events):
    async with fleet(max_loaded=1, max_wait=0, a={}, b={}) as server, busy(server, "a"):
        waiting = asyncio.create_task(ask(server, "b"))
        await reaches(events, "a", State.DRAINING)
        waiting.cancel()
        assert (await ask(server, "a")).text
    assert states(events, "b") == [State.WAITING, State.UNLOADED]


async def test_the_wait_for_room_has_a_bound(fleet, monkeypatch):
    monkeypatch.setattr(eviction, "DRAIN_SECONDS", 0.1)
    async with fleet(max_loaded=1, max_wait=0, a={}, b={}) as server, busy(server, "a"):
        with pytest.raises(llamasup.UnavailableError, match="Requests to a held its memory"):
            await ask(server, "b")
        assert (await ask(server, "a")).text


async def test_idle_time_counts_from_the_end_of_the_last_request(fleet, events):
    async with fleet(a={"idle-unload": "0.1s"}, clock={"idle-unload": "0.3s"}) as server:
        async with busy(server, "a"):
            await ask(server, "clock")
            await reaches(events, "clock", State.UNLOADED)
            assert await loaded(server) == "a"
        while await loaded(server):  # looking does not count as use
            await server.client.metrics()
            await server.client.slots(model="a")
        assert await server.client.slots(model="a") == []


async def test_memory_is_kept_and_the_cache_gets_what_is_left(fleet):
    async with fleet(memory="200MiB", a={}, b={}, c={"ctx-size": 256, "cache-ram": 10}) as server:
        for name, expected in zip("acb", ["a", "ac", "bc"], strict=True):
            await ask(server, name)
            assert await loaded(server) == expected
            (memory,) = (await server.client.status()).memory
            assert sum(one.memory_info().rss for one in workers()) < memory.used <= 200 * MIB
        argv = (await status(server, "b")).command
        assert 0 < int(argv[argv.index("--cache-ram") + 1]) < 50
        assert (await status(server, "c")).command.count("--cache-ram") == 1


async def test_a_model_larger_than_the_machine_is_warned_of_and_loads_alone(
    fleet, events, monkeypatch
):
    monkeypatch.setattr(machine, "available_memory", lambda: 80 * MIB)
    async with fleet(a={"ctx-size": 256}, z={}) as server:
        for name in "aza":
            await ask(server, name)
            assert await loaded(server) == name
        assert [event.model for event in events if "loads alone" in str(event)] == ["z"]


async def test_a_model_that_cannot_load_says_why_and_spares_the_others(fleet, tmp_path):
    path = write_tiny_model(tmp_path / "x.gguf", architecture="future")
    async with fleet(max_loaded=1, a={}, x={"model": path}) as server:
        for name in "xax":
            with contextlib.ExitStack() as stack:
                if name == "x":
                    cause = "does not know the model's architecture"
                    stack.enter_context(pytest.raises(llamasup.UnavailableError, match=cause))
                await ask(server, name)
        assert await loaded(server) == "a"
        assert "Command: " in (await status(server, "x")).last_error
        write_tiny_model(path)
        assert (await server.client.load("x")).state is State.READY
    with pytest.raises(llamasup.ServerError, match="The model x was not loaded"):
        async with fleet(x={"model": write_tiny_model(path, architecture="future"), "pinned": 1}):
            pass


async def test_a_pinned_model_is_tried_again_by_itself(fleet, events, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "RETRY_SECONDS", 0.1)
    path = write_tiny_model(tmp_path / "p.gguf")
    async with fleet(p={"model": path, "pinned": True}) as server:
        path.unlink()
        workers()[0].kill()
        await eventually(lambda: State.FAILED in states(events, "p"))
        assert (await server.client.status()).healthy
        write_tiny_model(path)
        await reaches(events, "p", State.READY)


async def test_an_unload_waits_for_running_requests(fleet, events):
    async with fleet(a={}) as server:
        async with server.client.stream_chat(MESSAGES, max_tokens=3000) as stream:
            reply, after = await asyncio.gather(stream.reply(), server.client.unload("a"))
        assert (reply.usage.completion_tokens, after.state, workers()) == (3000, "unloaded", [])


async def test_an_input_that_fits_the_context_is_embedded(fleet, embedder, reranker):
    decoder = {"embedding": True, "pooling": "mean", "ctx-size": 3000}
    async with fleet(d=decoder, e={"model": embedder}, r={"model": reranker}) as server:
        assert len((await server.client.embed(["a" * 2990] * 4, model="d")).vectors) == 4
        assert len((await server.client.embed(["cat " * 510] * 4, model="e")).vectors) == 4
        assert len((await server.client.rerank("a", ["cat " * 500] * 4, model="r")).results) == 4


def conversation(number, turns):
    opening = [{"role": "system", "content": "Be brief. " * 30}]
    turn = [{"role": "user", "content": f"{number} " * 100}, {"role": "assistant", "content": "Hm"}]
    return [*opening, *(turn * turns)[:-1]]


async def test_a_conversation_stays_with_its_replica_unless_that_is_full(fleet):
    table = {"parallel": 1, "cache-ram": 0, "env": [{"GPU": 0}, {"GPU": 1}]}
    async with fleet(a=table) as server:
        pids = [worker.pid for worker in (await server.client.load()).workers]
        assert [psutil.Process(pid).environ()["GPU"] for pid in pids] == ["0", "1"]
        sizes = {}
        for turn, number in enumerate([1, 2, 2, 1, 1, 2], start=1):
            reply = await ask(server, "a", conversation(number, turn))
            assert reply.timings.cache_n >= sizes.get(number, 0)
            sizes[number] = reply.usage.prompt_tokens
        async with busy(server, "a", conversation(1, 1)):
            assert (await ask(server, "a", conversation(1, 2))).text


async def test_replicas_share_adapter_scales_and_cover_for_each_other(fleet, held, tmp_path):
    table = {"replicas": 2, "lora": write_tiny_adapter(tmp_path / "a.gguf"), "preload": True}
    async with fleet(a=table | {"server": held}) as server:
        await server.client.set_lora_adapters({0: 0.25})
        (tmp_path / "hold").touch()  # So only the sibling can answer.
        async with server.client.stream_chat(MESSAGES, max_tokens=3000) as stream:
            (pid,) = (one.pid for one in (await status(server, "a")).workers if one.requests)
            os.kill(pid, signal.SIGKILL)
            assert len((await stream.reply()).text.split()) == 3000
        assert (await server.client.lora_adapters())[0].scale == 0.25
        (tmp_path / "hold").unlink()
        while sum(one.serving for one in (await status(server, "a")).workers) < 2:
            await asyncio.sleep(0.01)
        assert [(await server.client.lora_adapters())[0].scale for _ in range(4)] == [0.25] * 4


async def test_a_drain_does_not_hold_up_a_model_that_fits_anyway(fleet, events):
    large = {"cache-ram": 100}
    async with fleet(memory="250MiB", max_wait=0, a=large, b=large, c={"c": 256}) as server:
        async with busy(server, "a"):
            waiting = asyncio.create_task(ask(server, "b"))
            await reaches(events, "a", State.DRAINING)
            assert (await ask(server, "c")).text
        await waiting
        assert await loaded(server) == "bc"


async def test_a_pinned_models_cache_gives_room_to_a_model_that_is_added(fleet, tiny):
    async with fleet(memory="1GiB", p={"pinned": True}) as server:
        tables = {"p": {"pinned": True}, "n": {"cache-ram": 600}}
        defaults = {"model": tiny, "threads": 1}
        changes = await server.reload(
            llamasup.Config(memory="1GiB", defaults=defaults, models=tables)
        )
        assert changes.restarted == ["p"]
        assert (await ask(server, "n")).text


async def test_pinned_models_can_trade_memory_in_one_reload(fleet, tiny):
    small, large = ({"pinned": True, "cache-ram": size} for size in (1, 200))
    async with fleet(memory="400MiB", a=small, b=large) as server:
        defaults, tables = {"model": tiny, "threads": 1}, {"a": large, "b": small}
        await server.reload(llamasup.Config(memory="400MiB", defaults=defaults, models=tables))
        assert await loaded(server) == "ab"
        assert (await status(server, "a")).memory["host"] > 200 * MIB


async def test_a_lost_replica_is_told_of_and_a_reload_brings_it_back(fleet, events, tiny, wrapped):
    flag = tiny.with_name("broken")
    flaky = wrapped(f'[ "$1$BAD" = --model1 -a -e "{flag}" ] && echo "invalid magic" && exit 1')
    table = {"server": flaky, "env": [{"BAD": 0}, {"BAD": 1}], "preload": True}
    async with fleet(a=table) as server:
        flag.touch()
        os.kill((await status(server, "a")).workers[1].pid, signal.SIGKILL)
        await eventually(lambda: any("Replica 1 is down" in str(event) for event in events))
        await asyncio.gather(*(ask(server, "a") for _ in range(8)))
        assert [worker.serving for worker in (await status(server, "a")).workers] == [True, False]
        flag.unlink()
        assert (await server.reload()).restarted == ["a"]
        assert [worker.serving for worker in (await status(server, "a")).workers] == [True, True]
