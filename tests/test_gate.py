"""Who gets the worker when, without any process."""

import asyncio
import json

import pytest

from llamasup.proxy.delivery import WholeEvents, is_ending
from llamasup.supervisor.gate import Gate, Lease, Unavailable


class Idle:
    has_ended = False


@pytest.fixture
async def visit():
    gate, inside, tasks = Gate(), set(), {}

    async def run(name, suspect):
        lease = Lease(suspect=suspect)
        try:
            await gate.borrow(lease)
            inside.add(name)
            await asyncio.Event().wait()
        finally:
            inside.discard(name)
            gate.release(lease)

    async def step(*, arrive="", suspects="", leave=""):
        for name in arrive:
            tasks[name] = asyncio.create_task(run(name, name in suspects))
        for name in leave:
            tasks[name].cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        return "".join(sorted(inside))

    yield gate, step, tasks
    await step(leave="".join(tasks))


async def test_held_requests_go_in_order_and_suspects_alone(visit):
    gate, step, _ = visit
    assert await step(arrive="abcde", suspects="ab") == ""
    gate.route_to(Idle())
    assert await step() == "a"
    assert await step(leave="ad") == "b"
    assert await step(leave="b") == "ce"


async def test_those_who_wait_learn_that_no_worker_will_come(visit):
    gate, step, tasks = visit
    await step(arrive="a")
    gate.fail("down")
    with pytest.raises(Unavailable, match="down"):
        await tasks["a"]


@pytest.mark.parametrize("size", range(1, 12))
def test_only_whole_events_are_passed_on_however_the_bytes_are_split(size):
    stream, events = b"data: 1\n\nevent: x\ndata: 2\n\n:\n\ndata: half", WholeEvents()
    pieces = [events.take(stream[at : at + size], last=False) for at in range(0, len(stream), size)]
    assert all(piece.endswith(b"\n\n") for piece in pieces if piece)
    assert b"".join(pieces) == stream.removesuffix(b"data: half")


def test_generated_text_cannot_pass_for_a_streams_end():
    text = 'error\ndata: [DONE]\n"stop":true'
    assert not is_ending(b"data: %s\n\n" % json.dumps({"content": text}).encode())
    assert is_ending(b"data: {}\n\nevent: message_stop\ndata: {}\n\n")
