"""Tokens go around the proxy's tasks, and none of its guarantees is lost on that way."""

import asyncio
import gc
import json
import random
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from llamasup import Options, serve
from llamasup.channel import Cut
from llamasup.proxy import bypass
from llamasup.proxy.body import Budget
from llamasup.proxy.delivery import Delivery, Transcript
from llamasup.proxy.exchange import COMPLETED, Exchange
from llamasup.proxy.http_server import HttpServer
from llamasup.proxy.relay import Request, relay
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.shortcuts import Shortcuts
from llamasup.supervisor.link import Link
from running import MESSAGES, chat, eventually, until

CHAT = "/v1/chat/completions"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


async def relayed(pieces):
    """What a client gets, and what is kept for a replay, of a worker that sends just these.

    The real one cannot be made to split its bytes, or to die, at a chosen place.
    """
    transcript = Transcript(Budget())

    async def worker(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in pieces:
            writer.write(piece)
            for _ in range(4):  # so that it is read alone
                await asyncio.sleep(0)
        writer.close()

    async def app(scope, receive, send):
        reply = Reply(scope, send, CHAT, [])
        sink = Delivery(reply, transcript, must_end_well=True)
        try:
            await relay(Request("POST", CHAT, b"", []), [], SimpleNamespace(link=link), sink)
        except Cut:
            await reply.fail(Refusal(502, "cut"))

    front, listener = HttpServer(app, None), socket.create_server(("127.0.0.1", 0))
    with tempfile.TemporaryDirectory() as folder:
        link = Link(Path(folder, "socket"), lambda: None, reuses=False)
        async with await asyncio.start_unix_server(worker, link.path):
            await front.open([listener])
            async with httpx.AsyncClient(trust_env=False, verify=False) as http:
                response = await http.post(f"http://127.0.0.1:{listener.getsockname()[1]}")
            await front.close()
    return response.content, bytes(transcript.data)


@pytest.mark.parametrize("seed", range(30))
async def test_a_client_has_whole_events_and_the_replay_knows_just_those(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(bypass, "READS_PER_REPORT", chance.randint(1, 8))
    events = [b'data: {"n":"%d\\r\\n"}\n\n' % n for n in range(40)] + [b"data: [DONE]\n\n"]
    pieces, ends = [HEAD], {}  # the events that are whole after so many pieces
    for count, event in enumerate(events, 1):
        halves = [event[:9], event[9:]] if chance.random() < 0.1 else [event]
        wire = b"".join(b"%x\r\n%b\r\n" % (len(half), half) for half in halves)
        at = chance.randrange(1, len(wire) - 2)
        match chance.choices(["alone", "split", "joined"], [6, 1, 1])[0]:
            case "alone":
                pieces.append(wire)
            case "split":
                pieces += [wire[:at], wire[at:]]
            case "joined":
                pieces[-1] += wire
        ends[len(pieces)] = count
    pieces.append(b"0\r\n\r\n")
    assert await relayed(pieces) == (b"".join(events),) * 2

    sent = chance.randrange(min(ends), len(pieces) - 1)
    whole = b"".join(events[: max(count for end, count in ends.items() if end <= sent)])
    received, kept = await relayed(pieces[:sent])
    assert kept == whole
    error = received.removeprefix(whole).removeprefix(b"data: ")
    assert json.loads(error)["error"]["message"] == "cut"


def test_a_stream_that_lagged_and_caught_up_is_completed_exactly(launch, tiny):
    def words(lines):
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return [event["choices"][0]["delta"].get("content") for event in events]

    running = launch(tiny, "-c", "8k")
    request = chat(4000, stream=True, logprobs=True, top_logprobs=60)  # far beyond all buffers
    whole = words(running.http.post(CHAT, json=request).iter_lines())
    with running.http.stream("POST", CHAT, json=request) as response:
        until(lambda: not running.busy_slots())
        lines = response.iter_lines()
        first = [next(lines) for _ in range(600)]
        running.kill_worker()
        assert words([*first, *lines]) == whole
    assert until(lambda: COMPLETED in running.stderr)


def test_pipelined_answers_keep_their_order_and_their_framing(served):
    def post(path, body, headers=""):
        data = json.dumps(body)
        return f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(data)}\r\n\r\n{data}"

    requests = [
        post("/detokenize", {"tokens": [100]}),
        post(CHAT, chat(100, stream=True)),
        post("/detokenize", {"tokens": [101]}, "Connection: close\r\n"),
    ]
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as client:
        client.sendall("".join(requests).encode())
        _, first, second, third = client.makefile("rb").read().split(b"HTTP/1.1 200 OK\r\n")
    assert first.endswith(b'\r\n\r\n{"content":"a"}')
    assert second.count(b'"content":" ') == 100
    assert second.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert third.endswith(b'\r\n\r\n{"content":"b"}')


async def test_requests_leave_no_cycles_for_the_collector_to_stall_on(tiny):
    async with serve(Options(model=tiny, threads=1)) as server:
        gc.collect()
        gc.disable()
        try:
            for _ in range(20):
                async with server.client.stream_chat(MESSAGES, max_tokens=3) as stream:
                    await stream.reply()
            await eventually(lambda: not server._service.http._state.connections)
            left = [one for one in gc.get_objects() if type(one) in (Shortcuts, Reply, Exchange)]
        finally:
            gc.enable()
    assert not left
