"""Cutting a stream into events, and seeing whether it has ended."""

import json

import pytest
from llamasup.proxy.dialects import find_route
from llamasup.proxy.relay.stream import WholeEvents


@pytest.mark.parametrize("size", range(1, 12))
def test_only_whole_events_are_passed_on_however_the_bytes_are_split(size):
    stream, events = b"data: 1\n\nevent: x\ndata: 2\n\n:\n\ndata: half", WholeEvents()
    pieces = [events.take(stream[at : at + size], last=False) for at in range(0, len(stream), size)]
    assert all(piece.endswith(b"\n\n") for piece in pieces if piece)
    assert b"".join(pieces) == stream.removesuffix(b"data: half")


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("/v1/chat/completions", b"data: [DONE]"),
        ("/completion", b'data: {"stop":true}'),
        ("/v1/messages", b"event: message_stop\ndata: {}"),
        ("/responses", b"event: response.completed\ndata: {}"),
    ],
)
def test_generated_text_cannot_pass_for_a_streams_end(path, ending):
    dialect, _ = find_route(path)
    forged = json.dumps({"content": f"error\n{ending.decode()}\n"}).encode()
    assert not dialect.ends(b"data: %s\n\n" % forged)
    assert dialect.ends(b"data: {}\n\n%b\n\n" % ending)
    assert dialect.ends(b'data: {"error":{}}\n\n')
