"""`llamasup.serve` inside somebody else's program."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import sys
import threading
import time

import anyio
import fastapi
import httpx
import psutil
import pytest
import trustme
import uvicorn
import uvloop

import llamasup
from llamasup import Client, State
from llamasup.system.memory_folder import MemoryFolder
from running import MESSAGES, eventually, workers


@pytest.fixture
def options(tiny):
    return llamasup.Options(model=tiny, threads=1)


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) == before


def the_hosts_state():
    loggers = [logging.getLogger(name) for name in ("", "uvicorn.access", "uvicorn.error")]
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(list(one.handlers), one.level, one.propagate) for one in loggers],
        type(asyncio.get_event_loop_policy()),
    )


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_several_at_once_on_either_loop_impose_nothing(options, new_loop):
    async def main():
        before = the_hosts_state()
        async with llamasup.serve(options) as one, llamasup.serve(options) as other:
            assert one.url != other.url
            for server in (one, other):
                assert (await server.client.chat(MESSAGES, max_tokens=2)).text
            assert the_hosts_state() == before
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


def test_the_usage_runs_quietly_in_a_program_of_its_own(tiny):
    program = f"""
import asyncio, llamasup
async def main():
    options = llamasup.Options(model={str(tiny)!r}, flash_attn="on", ctx_size=8192)
    async with llamasup.serve(options) as server:
        for _ in range(2):
            await server.client.chat({MESSAGES!r}, max_tokens=5)
        await server.reload(options.replace(ctx_size=16384))
        print((await server.client.props()).context_size)
asyncio.run(main())
"""
    result = subprocess.run(
        [sys.executable, "-Xdev", "-c", program], capture_output=True, text=True
    )
    complaints = [line for line in result.stderr.splitlines() if not line.startswith("Executing")]
    assert (result.stdout, complaints) == ("16384\n", [])


@pytest.mark.parametrize("moment", [State.LOADING, State.READY])
@pytest.mark.parametrize("insistently", [False, True])
async def test_cancelling_at_any_moment_reaps_everything(options, moment, insistently):
    def cancel_then(event):
        if isinstance(event, llamasup.StateChanged) and event.state is moment:
            (scope.cancel if insistently else task.cancel)()

    async def host():
        with scope:  # anyio's cancels every await, the cleanup's too
            async with llamasup.serve(options, on_event=cancel_then):
                await asyncio.Event().wait()

    scope, task = anyio.CancelScope(), asyncio.create_task(host())
    await asyncio.wait([task])
    assert task.cancelled() or scope.cancelled_caught


async def test_cancelling_while_the_folder_of_prompts_is_made_removes_it(options, monkeypatch):
    def open_slowly(folder):
        folders.append(folder.path)
        time.sleep(0.3)
        open_at_once(folder)

    folders, open_at_once = [], MemoryFolder.open
    monkeypatch.setattr(MemoryFolder, "open", open_slowly)
    task = asyncio.create_task(llamasup.serve(options).__aenter__())
    await eventually(lambda: folders)
    task.cancel()
    await asyncio.wait([task])
    await asyncio.get_running_loop().shutdown_default_executor()
    assert not folders[0].exists()


async def test_cancelling_during_the_checks_reaps_them(options, wrapped):
    async def host():
        with scope:
            await llamasup.serve(options, server=wrapped("sleep 0.3")).__aenter__()

    scope, task = anyio.CancelScope(), asyncio.create_task(host())
    await eventually(psutil.Process().children)
    scope.cancel()
    await task
    assert scope.cancelled_caught


async def test_an_ordinary_exit_lets_a_slow_reader_finish(options):
    async def read(client):
        async with client.stream_chat(MESSAGES, max_tokens=1000) as stream:
            begun.set()
            await asyncio.sleep(0.5)  # long after the proxy has written its last byte
            return await stream.reply()

    begun = asyncio.Event()
    async with llamasup.serve(options) as server:
        reader = asyncio.create_task(read(server.client))
        await begun.wait()
    assert (await reader).usage.completion_tokens == 1000
    with pytest.raises(llamasup.ServerError, match="was stopped"):
        await server.wait()


async def test_typed_events_reach_a_callback_on_the_loop(options, caplog):
    events, threads = [], set()

    def listen(event):
        events.append(event)
        threads.add(threading.current_thread())
        if isinstance(event, llamasup.WorkerDied):
            raise KeyError("the host's own")

    def seen(kind):
        return [event for event in events if isinstance(event, kind)]

    async with llamasup.serve(options.replace(ubatch_size=4096), on_event=listen):
        (first,) = workers()
        first.kill()
        await eventually(lambda: len(seen(llamasup.WorkerReady)) == 2)
    states = ["loading", "ready", "restarting", "ready", "unloaded"]
    assert [event.state for event in seen(llamasup.StateChanged)] == states
    (death,) = seen(llamasup.WorkerDied)
    assert (death.model, death.pid, death.cause) == ("tiny", first.pid, llamasup.Cause.KILLED)
    assert "--ubatch-size" in events[0].text  # from the checks, which run in a thread
    assert threads == {threading.current_thread()}
    assert "the host's own" in caplog.text


async def test_its_client_reaches_it_however_it_listens(options, tmp_path):
    certificate = trustme.CA().issue_cert("llm.example")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    guarded = options.replace(api_key="key", api_prefix="/llm", ssl_cert_file=pem, ssl_key_file=pem)
    for variant in (guarded, options.replace(host=str(tmp_path / "a.sock"))):
        async with llamasup.serve(variant) as server:
            assert (await server.client.status()).models[0].state is State.READY
            async with server.client.stream_chat(MESSAGES, max_tokens=3) as stream:
                assert (await stream.reply()).text


async def test_its_only_model_can_be_unloaded_and_comes_back(options):
    async with llamasup.serve(options) as server:
        assert (await server.client.unload()).state is State.UNLOADED
        assert workers() == []
        assert (await server.client.chat(MESSAGES, max_tokens=1)).text
        assert (await server.client.reload()).restarted == []


async def test_it_can_be_mounted_in_fastapi(options):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with llamasup.serve(options.replace(api_key="key")) as server:
            app.mount("/llm ä", server.app)
            yield

    host = uvicorn.Server(uvicorn.Config(fastapi.FastAPI(lifespan=lifespan), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/llm ä"
        hosting = asyncio.create_task(host.serve([listener]))
        await eventually(lambda: host.started)
        async with llamasup.Client(url, api_key="key") as client, httpx.AsyncClient() as http:
            async with client.stream_chat(MESSAGES, max_tokens=1_000_000) as stream:
                await anext(stream)
            while (await client.status()).models[0].running:
                await asyncio.sleep(0.01)
            assert (await client.request("GET", "/props", headers={"host": "app.example"})).json()
            assert (await http.get(f"{url}/props")).status_code == 401
            page = await http.get(f"{url}/llamasup", follow_redirects=True)
            assert "<title>llamasup" in page.text
        host.should_exit = True
        await hosting


async def test_token_ids_are_embedded_only_if_they_are_the_models_own(launch, embedder):
    running = launch(embedder)
    for ids in ([32, 8415], [[32, 8415]]):
        refusal = running.http.post("/v1/embeddings", json={"input": ids})
        assert (refusal.status_code, "check_embedding_ctx_length" in refusal.text) == (400, True)
    ids = running.http.post("/tokenize", json={"content": "A cat", "add_special": True}).json()
    async with Client(running.url) as client:
        of_ids, of_text = (await client.embed([ids["tokens"], "A cat"])).vectors
    assert of_ids == pytest.approx(of_text, abs=1e-4)
