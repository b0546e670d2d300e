"""Forwarding from a scripted upstream, whose bytes are split and cut at chosen places."""

import json
import random

import pytest

from llamasup.proxy.http.response import HTTPError, ResponseWriter
from llamasup.proxy.relay.forward import ProxiedRequest
from llamasup.proxy.request import ByteBudget, Request
from llamasup.proxy.routing import ModelInfo
from llamasup.supervisor.worker.connection import Cut


def stream(name, words):
    choices = ([{"index": 0, "delta": {"content": word}}] for word in words)
    events = [json.dumps({"id": name, "choices": one}, separators=",:") for one in choices]
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()


class Scripted:
    def __init__(self, attempts, chance):
        self._attempts, self._chance = iter(attempts), chance

    async def send(self, *_):
        self._rest, self._is_whole = next(self._attempts)
        return 200, [(b"content-type", b"text/event-stream")]

    async def read(self):
        if not self._rest:
            raise Cut
        size = self._chance.randint(1, 150)
        data, self._rest = self._rest[:size], self._rest[size:]
        return data, self._is_whole and not self._rest

    async def explain_cut(self):
        return "It died"

    def close(self, *, answered):
        pass


async def forwarded(attempts, chance):
    async def receive():
        return {"type": "http.request", "body": b'{"stream": true}'}

    async def send(message):
        writes.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    request = Request(scope | {"headers": [], "query_string": b""}, receive, "")
    writes, budget = [], ByteBudget()
    await request.read_body(budget)
    model, upstream = ModelInfo("a", (), True, None), Scripted(attempts, chance)
    writer = ResponseWriter(scope, send, request.dialect, [])
    await ProxiedRequest(request, writer, model, upstream, lambda _: None, budget).run()
    return writes


@pytest.mark.parametrize("seed", range(30))
async def test_a_client_gets_one_stream_of_whole_events_wherever_it_is_cut(seed):
    chance, words = random.Random(seed), [f"{number}\r\n" for number in range(40)]
    first, second, third = (stream(name, words) for name in "abc")
    cuts = [chance.randrange(100, len(first)) for _ in range(2)]
    # The second ends as if it were whole, as a worker's answer can when it is told to stop.
    writes = await forwarded(
        [
            (first[: cuts[0]], False),
            (second[: cuts[1]].rpartition(b"\n\n")[0] + b"\n\n", True),
            (third, True),
        ],
        chance,
    )
    assert all(one.endswith(b"\n\n") for one in writes if one)
    assert b"".join(writes) == first


async def test_a_replay_that_ends_sooner_is_an_error():
    attempts = [(stream("a", "abc")[:-20], False), (stream("b", "a"), True)]
    with pytest.raises(HTTPError, match="ended sooner"):
        await forwarded(attempts, random.Random(0))
