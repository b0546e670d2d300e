"""The proxy passes llama-server's API through, and cancels for clients that leave."""

import asyncio
import json
import re
import socket
import subprocess
import time

import anthropic
import httpx
import openai
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from llamasup import Options, serve
from llamasup.proxy import request as requests
from llamasup.proxy.backend import fleet_backend
from llamasup.proxy.http import client_connection
from llamasup.supervisor.worker.connection import request_head
from running import CHAT, ENDLESS, MESSAGES, chat, eventually, until


def test_the_openai_sdk_works(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        whole = client.chat.completions.create(model="any", **chat(8))
        chunks = client.chat.completions.create(model="any", stream=True, **chat(8))
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == whole.choices[0].message.content
        assert len(streamed.split()) == 8
        assert client.responses.create(model="any", input="Hi", max_output_tokens=3).output_text
        assert client.models.list().data[0].id.endswith("tiny.gguf")


def test_the_anthropic_sdk_works(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
        request = {"model": "any", "messages": MESSAGES, "max_tokens": 8}
        assert len(client.messages.create(**request).content[0].text.split()) == 8
        with client.messages.stream(**request) as stream:
            assert len(stream.get_final_text().split()) == 8
        assert client.messages.count_tokens(model="any", messages=MESSAGES).input_tokens > 0


def test_an_offer_of_http2_is_declined_and_the_body_kept(served):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for _ in range(2):  # on one connection
        response = served.http.post("/detokenize", json={"tokens": [100]}, headers=offer)
        assert response.json() == {"content": "a"}
    curl = ["curl", "-s", "--http2", f"{served.url}/detokenize", "-d", '{"tokens": [100]}']
    assert json.loads(subprocess.check_output(curl)) == {"content": "a"}


def test_a_websocket_can_be_refused(served):
    address = served.url.replace("http", "ws")
    with pytest.raises(InvalidStatus, match="404"):
        connect(f"{address}/nowhere", proxy=None)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{address}/v1/realtime", origin="https://evil.example", proxy=None)


def tokens_made(running):
    """The most that any slot generated for its last request, once all are idle."""
    until(lambda: not running.busy_slots())
    slots = running.http.get("/slots").json()
    return max(token["n_decoded"] for slot in slots for token in slot.get("next_token", []))


@pytest.mark.parametrize(
    ("stream", "header"), [(True, ""), (False, ""), (False, "X-Conversation-Id: no stream\r\n")]
)
def test_a_client_that_leaves_cancels_its_request(launch, tiny, stream, header):
    running = launch(tiny, "-lv", "3")
    content = json.dumps(chat(ENDLESS, stream=stream))
    request = f"POST {CHAT} HTTP/1.1\r\n{header}Content-Length: {len(content)}\r\n\r\n{content}"
    with socket.create_connection(("127.0.0.1", running.http.base_url.port)) as client:
        client.sendall(request.encode())
        until(running.busy_slots)
    assert tokens_made(running) < ENDLESS
    assert until(lambda: "cancel task" in running.stderr)


def test_bytes_arrive_while_the_answer_is_made(served):
    with served.http.stream("POST", CHAT, json=chat(ENDLESS, stream=True)) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        assert served.busy_slots() == 1
    until(lambda: not served.busy_slots())


def test_a_detached_stream_goes_on_without_its_client(served):
    headers = {"X-Conversation-Id": "talk"}
    with served.http.stream("POST", CHAT, json=chat(1000, stream=True), headers=headers):
        pass
    resumed = served.http.get("/v1/stream", params={"conv_id": "talk"}).text
    assert resumed.count('"content":" ') == 1000
    assert resumed.endswith("data: [DONE]\n\n")


@pytest.fixture
def large_file(launch, tiny, tmp_path):
    size = 512 << 20
    (tmp_path / "static").mkdir()
    with (tmp_path / "static" / "large").open("wb") as file:
        file.truncate(size)
    return launch(tiny, "--path", tmp_path / "static"), size


def test_a_slow_client_slows_the_worker_instead_of_filling_memory(large_file):
    running, size = large_file
    proxy = psutil.Process(running.process.pid)
    before = proxy.memory_info().rss
    with running.http.stream("GET", "/large") as response:
        time.sleep(1)  # time enough to take in the file, were there no backpressure
        assert proxy.memory_info().rss - before < 20 << 20
        assert sum(map(len, response.iter_raw())) == size


def test_a_cut_body_is_a_broken_transfer(large_file):
    running, _ = large_file
    with running.http.stream("GET", "/large") as response:
        running.worker.kill()
        with pytest.raises(httpx.TransportError):
            response.read()


@pytest.fixture
async def embedded(tiny):
    """A server in this process, on plain asyncio, so that its limits can be made small."""
    async with (
        serve(Options(model=tiny, threads=1)) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        yield http


async def test_bodies_are_bounded(embedded, monkeypatch):
    monkeypatch.setattr(requests, "MAX_BODY_BYTES", 1000)
    response = await embedded.post("/v1/messages", content=b" " * 1001)
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
    monkeypatch.setattr(requests, "MAX_TOTAL_BYTES", 100)
    assert (await embedded.post("/tokenize", content=b" " * 101)).status_code == 503
    assert (await embedded.post("/tokenize", json={"content": "a"})).status_code == 200


async def test_a_stalled_body_is_given_up(embedded, monkeypatch):
    monkeypatch.setattr(requests, "SILENCE_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", embedded.base_url.port)
    writer.write(b"POST /tokenize HTTP/1.1\r\nContent-Length: 10\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_open_requests_are_bounded(embedded, monkeypatch):
    monkeypatch.setattr(fleet_backend, "MAX_REQUESTS", 1)
    monkeypatch.setattr(fleet_backend, "SPARE_REQUESTS", 0)
    async with embedded.stream("POST", CHAT, json=chat(ENDLESS, stream=True)):
        assert (await embedded.get("/props")).status_code == 503
        assert (await embedded.get("/health")).status_code == 200


async def raw_reply(http, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    writer.writelines(pieces)
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    writer.close()
    return int(head.split()[1]), json.loads(body)


async def test_a_head_is_bounded_in_size_and_time_and_errors_are_json(embedded, monkeypatch):
    start = b"POST /v1/messages HTTP/1.1\r\n"
    status, error = await raw_reply(embedded, start, b"X: ", b"x" * 70_000)
    assert (status, error["type"]) == (431, "error")
    assert (await raw_reply(embedded, b"no HTTP at all\r\n\r\n"))[0] == 400
    monkeypatch.setattr(client_connection, "HEAD_SECONDS", 0.05)
    assert (await raw_reply(embedded, start))[0] == 408


async def test_a_client_that_stops_reading_loses_its_slot(embedded, monkeypatch):
    monkeypatch.setattr(client_connection, "UNREAD_SECONDS", 0.05)
    request = chat(ENDLESS, stream=True, logprobs=True, top_logprobs=200)
    async with embedded.stream("POST", CHAT, json=request) as response:
        while any(slot["is_processing"] for slot in (await embedded.get("/slots")).json()):
            await asyncio.sleep(0.05)
        with pytest.raises(httpx.TransportError):
            await response.aread()


def test_a_body_that_the_worker_does_not_read_never_reaches_another_request(served):
    smuggled = b"GET /props HTTP/1.1\r\nHost: localhost\r\n\r\n"
    for method in ("GET", "DELETE", "HEAD"):
        served.http.request(method, "/lora-adapters", content=smuggled)
        assert served.http.post("/detokenize", json={"tokens": [100]}).json() == {"content": "a"}


async def test_what_a_client_left_unread_never_begins_another_answer(tiny):
    async with serve(Options(model=tiny, threads=1)) as server:
        (worker,) = server._service.fleet.state.workers()
        abandoned = await worker.runner.process.pool.open([request_head("GET", b"/props", 0)])
        await eventually(lambda: abandoned.is_complete)
        worker.runner.process.pool.release(abandoned)
        assert await server.client.detokenize([100]) == "a"
