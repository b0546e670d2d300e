"""One request to a worker and its answer, on a connection of their own.

Not httpx, which costs milliseconds for each request and spins on a frozen worker's full backlog.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import cast

import httptools

BUFFERED_BYTES = 64 << 10  # beyond this, the worker waits for whoever reads its answer


class NotSent(ConnectionError):
    """The worker ended before it saw the request."""


class Cut(ConnectionError):
    """The answer broke off."""


def request_head(
    method: str, target: bytes, size: int, headers: Iterable[tuple[bytes, bytes]] = ()
) -> bytes:
    lines = [b"%s %s HTTP/1.1\r\nhost: localhost\r\nconnection: close" % (method.encode(), target)]
    lines += [b"%s: %s" % header for header in headers]
    if size or method not in ("GET", "HEAD"):
        lines.append(b"content-length: %d" % size)
    return b"\r\n".join([*lines, b"", b""])


class Channel(asyncio.Protocol):
    def __init__(self, on_close: Callable[["Channel"], None]) -> None:
        self.status = 0  # once the whole head is here
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_complete = False
        self.shortcut: Callable[[bytes], bool] | None = None
        """Offered each piece while `read` waits. One that it takes wakes no task."""
        self._on_close = on_close
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body = b""
        self._waiter: asyncio.Future[None] | None = None

    async def head(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """What has come of the body. `is_complete` then tells whether that was the last."""
        while not (self._body or self.is_complete):
            await self._more()
        body, self._body = self._body, b""
        if len(body) > BUFFERED_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        return body

    async def read_all(self) -> bytes:
        pieces = [await self.read()]
        while not self.is_complete:
            pieces.append(await self.read())
        return b"".join(pieces)

    def close(self) -> None:
        """This is what cancels a request."""
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = self.shortcut = None  # each refers back to us
        self._on_close(self)
        self._wake()

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close()
        is_middle = self._waiter and self._body and not self.is_complete
        if is_middle and self.shortcut and self.shortcut(self._body):
            self._body = b""
            return
        if len(self._body) > BUFFERED_BYTES and not self.transport.is_closing():
            self.transport.pause_reading()
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self.is_complete = True

    async def _more(self) -> None:
        if self._parser is None:
            raise Cut("the worker closed the connection")
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)
