"""`llamasup.serve` and `Server.reload`."""

import asyncio
import contextlib

import httpx
import pytest

import llamasup
from llamasup.supervisor.rules import eviction
from llamasup.system import machine
from running import CHAT, chat, eventually, workers
from tiny_model import write_tiny_model


@pytest.fixture
def options(tiny):
    return llamasup.Options(model=tiny, ctx_size="16k", threads=1)


@pytest.fixture(params=["beside", "swap"])
def room(request, monkeypatch):
    if request.param == "swap":
        monkeypatch.setattr(machine, "available_memory", lambda: 0)
    return request.param


@contextlib.asynccontextmanager
async def client_of(options, **settings):
    async with (
        llamasup.serve(options, **settings) as server,
        httpx.AsyncClient(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        yield server, http
    assert workers() == []


@contextlib.asynccontextmanager
async def traffic(http):
    """Requests one after another, every one of which must be answered."""
    going, most_workers = True, 0

    async def ask():
        nonlocal most_workers
        while going:
            (await http.post(CHAT, json=chat(5))).raise_for_status()
            most_workers = max(most_workers, len(workers()))

    tasks = [asyncio.create_task(ask()) for _ in range(2)]
    yield lambda: most_workers
    going = False
    await asyncio.gather(*tasks)


async def context(http):
    return (await http.get("/props")).json()["default_generation_settings"]["n_ctx"]


async def test_a_reload_loses_no_request(options, room):
    async with client_of(options) as (server, http), traffic(http) as most_workers:
        async with http.stream("POST", CHAT, json=chat(4000, stream=True)) as response:
            body, _ = await asyncio.gather(
                response.aread(), server.reload(options.replace(ctx_size="8k"))
            )
        assert body.count(b'"content":" ') == 4000
        assert await context(http) == 8192
        assert most_workers() == (2 if room == "beside" else 1)
        while len(workers()) > 1:  # the old one goes once it is drained
            await asyncio.sleep(0.02)


async def test_a_reload_that_fails_leaves_the_old_options_serving(options, room, tmp_path):
    future = write_tiny_model(tmp_path / "future.gguf", architecture="future")
    async with client_of(options) as (server, http), traffic(http):
        with pytest.raises(llamasup.ServerError, match="does not know the model's architecture"):
            await server.reload(options.replace(model=future, ctx_size="8k"))
        assert await context(http) == 16384
        await server.reload(options.replace(ctx_size="4k"))
        assert await context(http) == 4096


async def test_a_reload_is_checked_first(options):
    async with client_of(options) as (server, _):
        before = workers()
        with pytest.raises(llamasup.InputError, match="needs flash attention"):
            await server.reload(options.replace(flash_attn="off", cache_type_v="q8_0"))
        with pytest.raises(llamasup.InputError, match="--api-key belongs to the proxy"):
            await server.reload(options.replace(api_key="key"))
        assert workers() == before


async def test_a_swap_does_not_hold_requests_forever(options, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 0)
    monkeypatch.setattr(eviction, "DRAIN_SECONDS", 0.05)
    async with client_of(options) as (server, http):
        async with http.stream("POST", CHAT, json=chat(16000, stream=True)):
            with pytest.raises(llamasup.ServerError, match="nothing was changed"):
                await server.reload(options.replace(ctx_size="8k"))
        assert await context(http) == 16384


async def test_a_cancelled_reload_leaves_the_old_options_serving(options, room, held, tmp_path):
    async with client_of(options, server=held) as (server, http):
        (old,) = workers()
        (tmp_path / "hold").touch()
        reload = asyncio.create_task(server.reload(options.replace(ctx_size="8k")))
        (new,) = await eventually(lambda: set(workers()) - {old})
        reload.cancel()
        await eventually(lambda: not new.is_running())
        (tmp_path / "hold").unlink()
        assert reload.cancelled()
        assert await context(http) == 16384
        assert len(workers()) == 1


async def test_an_error_in_the_block_arrives_as_itself_and_reaps_the_worker(options):
    with pytest.raises(KeyError):
        async with llamasup.serve(options):
            raise KeyError
    assert workers() == []
    with pytest.raises(llamasup.InputError, match="--keep-cache"):
        async with llamasup.serve(options, keep_cache="much"):
            pass


async def test_leaving_during_a_reload_is_an_error_to_its_caller(options):
    async with llamasup.serve(options) as server:
        reload = asyncio.create_task(server.reload(options.replace(ctx_size="8k")))
        while len(workers()) < 2:
            await asyncio.sleep(0)
    with pytest.raises(llamasup.ServerError, match="not reloaded"):
        await reload


async def test_a_fault_of_our_own_gives_up_instead_of_hanging(options, monkeypatch, caplog):
    async with client_of(options, hang_timeout=1) as (server, http):
        monkeypatch.setattr(machine, "out_of_memory_kills", lambda: 1 / 0)
        with pytest.raises(llamasup.ServerError, match="ZeroDivisionError"):
            await server.wait()
        assert (await http.post(CHAT, json=chat(1))).status_code == 503
    assert "Giving up" in caplog.text
