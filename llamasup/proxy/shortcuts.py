"""What our own HTTP server offers beside ASGI. Mounted elsewhere, the app does without it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

SHORTCUTS = "llamasup.shortcuts"  # in a scope's state


class Shortcuts:
    """To one client's connection, whose protocol keeps them up to date."""

    cycle: RequestResponseCycle  # of the request that is being answered

    def __init__(self, transport: asyncio.Transport) -> None:
        self.write = transport.write
        self.is_clear = True  # the client is there, and keeps up
        self._is_gone = False
        self._task: asyncio.Task[Any] | None = None

    @property
    def takes_chunks(self) -> bool:
        """The response has begun in chunks, so more of them may go to `write`."""
        return bool(self.cycle.chunked_encoding)

    def note_departure(self) -> None:
        self.is_clear, self._is_gone = False, True
        if self._task:
            self.cycle.disconnected = True  # uvicorn tells only the last of pipelined requests
            self._task.cancel()

    def cancel_at_departure(self) -> None:
        """Cancel this task when the client leaves. Waiting in `receive` would take another."""
        if self._is_gone:
            raise ClientDisconnect
        self._task = asyncio.current_task()
        self.cycle.flow.resume_reading()

    def take_whole_body(self) -> bytes | None:
        """None if some of it is still to come."""
        cycle = self.cycle
        if cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        return body

    def begin(
        self, status: int, headers: Sequence[tuple[bytes, bytes]], data: bytes, *, last: bool
    ) -> bool:
        """A head with its whole body or its first chunk, in one write, so the client wakes once.

        False for what `send` has to do. That checks the headers too, and those of a preflight
        are made of the user's words.
        """
        cycle, length = self.cycle, dict(headers).get(b"content-length")
        is_plain = cycle.keep_alive and cycle.scope["method"] in ("GET", "POST") and status == 200
        if not (is_plain and self.is_clear and data and last == (length is not None)):
            return False
        lines = b"\r\n".join([b"HTTP/1.1 200 OK", *map(b": ".join, headers)])
        cycle.response_started = True
        if last:
            self.write(b"%b\r\n\r\n%b" % (lines, data))
            cycle.response_complete = True
            cycle.on_response()
        else:
            chunk = b"%x\r\n%b\r\n" % (len(data), data)
            self.write(b"%b\r\ntransfer-encoding: chunked\r\n\r\n%b" % (lines, chunk))
            cycle.chunked_encoding = True
        return True


def take_shortcuts(scope: Scope) -> Shortcuts | None:
    """Left in the scope, they would make a cycle, and collecting those stalls every request."""
    return scope.get("state", {}).pop(SHORTCUTS, None) if scope["type"] == "http" else None
