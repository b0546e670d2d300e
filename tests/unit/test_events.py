"""Cutting a stream into events, and seeing whether it has ended."""

import json

import pytest

from llamasup.conversation.dialects import chat
from llamasup.conversation.event_stream import EventParser
from llamasup.proxy.http.response import ResponseWriter
from llamasup.proxy.relay.passthrough import Passthrough


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("size", range(1, 12))
async def test_only_whole_events_are_passed_on_however_the_bytes_are_split(size):
    async def send(message):
        writes.append(message.get("body", b""))

    stream, writes = b"data: 1\n\nevent: x\ndata: 2\n\n:\n\ndata: half", []
    sink = Passthrough(ResponseWriter({"type": "http"}, send, chat.error, []))
    sink.start(200, [(b"content-type", b"text/event-stream")])
    for piece in pieces(stream, size):
        await sink.write(piece, last=False)
    assert all(one.endswith(b"\n\n") for one in writes if one)
    assert b"".join(writes) == stream.removesuffix(b"data: half")


@pytest.mark.parametrize("size", range(1, 12))
def test_a_token_counts_only_once_its_event_has_come(size):
    stream = ': tokens 1 2\ndata: {"a":"é"}\r\n\r\n:\n\n: tokens 3\ndata: {"a"'.encode()
    parser = EventParser()
    assert [one for piece in pieces(stream, size) for one in parser.feed(piece)] == [{"a": "é"}]
    assert parser.tokens == [1, 2]


@pytest.mark.parametrize("ending", ["data: [DONE]", 'data: {"stop":true}', 'data: {"error":{}}'])
def test_generated_text_cannot_pass_for_a_streams_end(ending):
    parser = EventParser()
    parser.feed(b"data: %b\n\n" % json.dumps({"content": f"error\n{ending}\n"}).encode())
    assert not parser.has_ended
    parser.feed(f"data: {{}}\n\n{ending}\n\n".encode())
    assert parser.has_ended
