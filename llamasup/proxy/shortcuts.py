"""An ASGI extension of our own HTTP server. Mounted elsewhere, the app does without it."""

import asyncio
import weakref
from collections.abc import Sequence

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

SHORTCUTS = "llamasup.shortcuts"


class ClientLine:
    """A client's connection, which its protocol keeps up to date."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.write = transport.write
        self.is_clear = True  # the client is there, and keeps up
        self.departure: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Shortcuts:
    def __init__(self, cycle: RequestResponseCycle, line: ClientLine) -> None:
        self._cycle = weakref.proxy(cycle)  # which holds us, through its scope
        self._line = line

    def departure(self) -> asyncio.Future[None]:
        """Done when the client has left. Waiting for that in `receive` would take a task."""
        self._cycle.flow.resume_reading()
        return self._line.departure

    def take_whole_body(self) -> bytes | None:
        """None if some of it is still to come."""
        cycle = self._cycle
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
        cycle, length = self._cycle, dict(headers).get(b"content-length")
        is_plain = cycle.keep_alive and cycle.scope["method"] in ("GET", "POST") and status == 200
        if not (is_plain and self._line.is_clear and data and last == (length is not None)):
            return False
        lines = b"\r\n".join([b"HTTP/1.1 200 OK", *map(b": ".join, headers)])
        cycle.response_started = True
        if last:
            self._line.write(b"%b\r\n\r\n%b" % (lines, data))
            cycle.response_complete = True
            cycle.on_response()
        else:
            chunk = b"%x\r\n%b\r\n" % (len(data), data)
            self._line.write(b"%b\r\ntransfer-encoding: chunked\r\n\r\n%b" % (lines, chunk))
            cycle.chunked_encoding = True
        return True

    def line_for_chunks(self) -> ClientLine | None:
        """Once the response has begun in chunks, more of them may be written there."""
        return self._line if self._cycle.chunked_encoding else None


def shortcuts_of(scope: Scope) -> Shortcuts | None:
    return (scope.get("extensions") or {}).get(SHORTCUTS)
