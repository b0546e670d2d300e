"""A worker gets only as many requests as it has slots, and the rest wait with us."""

import asyncio
import re

import httpx
import pytest

from llamasup import Options, serve
from running import CHAT, ENDLESS, chat, eventually, workers


@pytest.fixture
async def crowded(tiny):
    """Two slots, so that a few requests are a crowd."""
    async with (
        serve(Options(model=tiny, threads=1, parallel=2)) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        (model,) = server._service.fleet.models.values()
        yield http, model.queue


def asking(http, count, tokens, **more):
    return [asyncio.create_task(http.post(CHAT, json=chat(tokens, **more))) for _ in range(count)]


async def test_those_held_back_are_counted_and_hold_up_no_other_route(crowded):
    http, held = crowded
    running = asking(http, 2, ENDLESS)
    while not all(slot["is_processing"] for slot in (await http.get("/slots")).json()):
        await asyncio.sleep(0.01)
    waiting = asking(http, 5, 3)
    await eventually(lambda: len(held.waiting) == 5)
    (model,) = (await http.get("/llamasup/status")).json()["models"]
    assert (model["running"], model["waiting"]) == (2, 5)
    assert re.search(r"requests_deferred\{.*\} 5\n", (await http.get("/metrics")).text)
    assert (await http.post("/detokenize", json={"tokens": [100]})).json() == {"content": "a"}

    waiting.pop().cancel()
    await eventually(lambda: len(held.waiting) == 4)
    for request in running:
        request.cancel()
    answers = await asyncio.gather(*waiting)
    assert [answer.json()["usage"]["completion_tokens"] for answer in answers] == [3] * 4


async def test_a_queue_for_one_slot_leaves_the_others_free(crowded):
    http, _ = crowded
    for_the_first = asking(http, 3, ENDLESS, id_slot=0)
    while not (await http.get("/slots")).json()[0]["is_processing"]:
        await asyncio.sleep(0.01)
    assert (await http.post(CHAT, json=chat(1))).status_code == 200
    assert not any(request.done() for request in for_the_first)
    for request in for_the_first:
        request.cancel()


async def test_a_crash_loses_none_of_them(crowded):
    http, held = crowded
    (worker,) = workers()
    worker.suspend()
    requests = asking(http, 7, 20, stream=True)
    await eventually(lambda: len(held.waiting) == 5)
    worker.kill()
    answers = await asyncio.gather(*requests)
    assert [answer.text.count('"content":" ') for answer in answers] == [20] * 7


async def test_clients_that_do_not_read_keep_nobody_from_an_idle_worker(crowded):
    http, _ = crowded
    request = chat(2000, stream=True, logprobs=True, top_logprobs=100)  # far beyond all buffers
    async with http.stream("POST", CHAT, json=request), http.stream("POST", CHAT, json=request):
        assert (await http.post(CHAT, json=chat(1))).status_code == 200
