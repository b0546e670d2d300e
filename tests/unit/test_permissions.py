"""How long the id of a resumable stream belongs to its key."""

import pytest

from llamasup.plan.keys import Key
from llamasup.proxy import permissions
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.records.history import Records
from llamasup.proxy.request import ByteBudget, Request


async def stream_of(name):
    headers = [(b"x-conversation-id", b"1")]
    scope = {"type": "http", "method": "POST", "path": "/completion", "query_string": b""}
    request = Request(scope | {"headers": headers}, None, "")
    request.key = Key(name.encode(), name, admin=False)
    await request.replace_body(b'{"stream": true}', ByteBudget())
    return request


async def test_an_id_is_free_again_once_the_worker_has_forgotten_its_stream(monkeypatch):
    monkeypatch.setattr(permissions, "STREAM_SECONDS", 0)
    rules = permissions.Permissions(Records())
    replaced, running, other = [await stream_of(name) for name in ("bob", "bob", "alice")]
    rules.check_ownership(replaced)
    rules.check_ownership(running)
    rules.note_end(replaced)
    with pytest.raises(HTTPError, match="another key's stream"):
        rules.check_ownership(other)
    rules.note_end(running)
    rules.check_ownership(other)
