"""Streams that lag, share a connection, or have a large body."""

import gc
import json
import socket

import pytest

from llamasup import Options, serve
from llamasup.proxy.relay.attempts import COMPLETED, Attempts
from llamasup.proxy.request import Request
from llamasup.supervisor.state import Ticket
from running import CHAT, MESSAGES, chat, eventually, until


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
            await eventually(lambda: not server._service.http._state.tasks)
            left = [one for one in gc.get_objects() if type(one) in (Request, Attempts, Ticket)]
        finally:
            gc.enable()
    assert not left


LARGE = {"padding": [1] * 500_000, "temperature": 20, "top_k": 0, "min_p": 0, "top_p": 1}


def test_a_stream_with_a_large_body_is_completed(launch, tiny):
    running = launch(tiny)
    request = chat(3000, stream=True, ignore_eos=True) | LARGE
    with running.http.stream("POST", "/v1/chat/completions", json=request) as response:
        lines = response.iter_lines()
        for _ in range(40):
            next(lines)
        running.kill_worker()
        assert [line for line in lines if line][-1] == "data: [DONE]"
    assert until(lambda: COMPLETED in running.stderr)


def test_equal_prompts_at_the_end_of_a_large_body_get_different_answers(served):
    request = LARGE | {"prompt": ["a", "a"], "n_predict": 30, "ignore_eos": True, "stream": True}
    tokens = [[], []]
    for line in served.http.post("/completion", json=request).iter_lines():
        if line.startswith("data: {"):
            event = json.loads(line[6:])
            tokens[event["index"]] += event["tokens"]
    assert tokens[0] != tokens[1]


def test_pipelined_requests_are_answered_however_their_bytes_are_split(served):
    def post(token, headers=b""):
        head = b"POST /detokenize HTTP/1.1\r\n%bContent-Length: 16\r\n\r\n" % headers
        return head + b'{"tokens":[%d]}' % token

    def read_until(word):
        received = b""
        while word not in received:
            received += client.recv(1000) or pytest.fail(f"It was closed after {received}.")

    first, second = post(100), post(101)
    offering = post(102, b"Connection: Upgrade\r\nUpgrade: h2c\r\n")
    with socket.create_connection(("127.0.0.1", served.http.base_url.port), 10) as client:
        client.sendall(first + second[:10])
        read_until(b'{"content":"a"}')
        client.sendall(second[10:-3])
        served.http.get("/health")  # By now, those bytes have been read alone.
        client.sendall(second[-3:] + offering)
        read_until(b'{"content":"c"}')
