"""How long the id of a detached stream belongs to its key."""

import pytest

from llamasup.plan.keys import Key
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.relay import detached_streams

ALICE, BOB = (Key(name.encode(), name, admin=False) for name in ("alice", "bob"))


@pytest.mark.parametrize(("name", "value"), [("KEPT_SECONDS", 0), ("MAX_KEPT_BYTES", 3)])
async def test_an_id_is_free_again_once_its_stream_is_forgotten(monkeypatch, name, value):
    monkeypatch.setattr(detached_streams, name, value)
    streams = detached_streams.DetachedStreams()
    replaced = streams.start("1", BOB)
    first = replaced.__enter__()
    with streams.start("1", BOB) as running:
        assert first.is_withdrawn.is_set()
        replaced.__exit__(None, None, None)
        await running.send({"status": 200, "headers": []})
        await running.send({"body": b"data", "more_body": False})
        with pytest.raises(HTTPError, match="another key's stream"), streams.start("1", ALICE):
            pass
    with streams.start("1", ALICE) as taken:
        assert taken.owner == "alice"
