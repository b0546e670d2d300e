"""An ASGI extension of our own HTTP server. Mounted elsewhere, the app does without it."""

import asyncio
import weakref
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

SHORTCUTS = "llamasup.shortcuts"


class Shortcuts:
    def __init__(self, cycle: RequestResponseCycle, departure: asyncio.Future[None]) -> None:
        self._cycle = weakref.proxy(cycle)  # which holds us, through its scope
        self._departure = departure

    def departure(self) -> asyncio.Future[None]:
        """Done when the client has left. Waiting for that in `receive` would take a task."""
        self._cycle.flow.resume_reading()
        return self._departure

    def has_whole_body(self) -> bool:
        """Then `receive` will not wait, and needs no timer."""
        return not self._cycle.more_body

    def join_head_and_body(self) -> None:
        """Send the next two writes as one, so that the client wakes once."""
        if self._cycle.scope["method"] != "HEAD":
            self._cycle.transport = _Joining(self._cycle)

    def write_chunk(self, data: bytes) -> bool:
        """As `send` for a middle chunk, with no task woken. False if it would have to wait."""
        cycle = self._cycle
        if not cycle.chunked_encoding or cycle.flow.write_paused or cycle.transport.is_closing():
            return False
        cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True


class _Joining:
    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._transport: asyncio.Transport = cycle.transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def shortcuts_of(scope: Scope) -> Shortcuts | None:
    return (scope.get("extensions") or {}).get(SHORTCUTS)
