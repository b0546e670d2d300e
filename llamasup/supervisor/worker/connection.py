"""One HTTP connection to a worker, with one request on it at a time.

httpx will not do here: it costs a millisecond for a request and a tenth of one for a token, and it
spins on the full backlog of a frozen worker.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import cast

import httptools

LOCALHOST = (b"host", b"localhost")
BUFFERED_BYTES = 64 << 10  # beyond this, the server waits for whoever reads its answer
# Waking up for a piece costs far more than handling it, so the socket gathers those that come
# this close together. The first ones are read at once, which keeps a short answer from waiting.
GATHER_SECONDS = 0.001
EAGER_PIECES = 32


class NotSent(ConnectionError):
    """The worker ended before it saw the request."""


class Cut(ConnectionError):
    """The answer broke off."""


def request_head(
    method: str, target: bytes, size: int, headers: Iterable[tuple[bytes, bytes]] = (LOCALHOST,)
) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers)]
    if size or method not in ("GET", "HEAD"):
        lines.append(b"content-length: %d" % size)
    return b"\r\n".join([*lines, b"", b""])


class Connection(asyncio.Protocol):
    def __init__(self, on_close: Callable[["Connection"], None]) -> None:
        self.status = 0  # once the whole head is here
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_complete = False
        self.on_ahead: Callable[[], None] | None = None  # It can go no further until it is read.
        self._is_kept_alive = False  # by the server, once the answer is complete
        self._on_close = on_close
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body = b""
        self._waiter: asyncio.Future[None] | None = None
        self._pieces = 0
        self._listening_since = 0.0  # for the next piece, on the monotonic clock

    @property
    def is_reusable(self) -> bool:
        """Whether its answer was read to the last byte, so that none can begin the next one."""
        # After an error, the server may not have read the whole request.
        return self._is_kept_alive and self.status == 200 and not self._body

    async def head(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """Return what has come of the body. `is_complete` then tells whether that was the last."""
        while not (self._body or self.is_complete):
            await self._more()
        body, self._body = self._body, b""
        if len(body) > BUFFERED_BYTES:
            self._listen()
        return body

    async def read_all(self) -> bytes:
        pieces = [await self.read()]
        while not self.is_complete:
            pieces.append(await self.read())
        return b"".join(pieces)

    def reset(self) -> None:
        """Prepare for another request."""
        self.status, self.headers, self.on_ahead, self._pieces = 0, [], None, 0
        self.is_complete = self._is_kept_alive = False

    def close(self) -> None:
        """Break the connection, which cancels its request at the worker."""
        self.on_ahead = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # it refers back to us
        self._on_close(self)
        self._wake()

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close()
            return
        is_full = len(self._body) > BUFFERED_BYTES
        if is_full:
            self.transport.pause_reading()
        elif not self.is_complete:
            self._gather_if_rapid()
        if (is_full or self.is_complete) and self.on_ahead:
            self.on_ahead()
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        assert self._parser is not None
        self.is_complete, self._is_kept_alive = True, self._parser.should_keep_alive()

    def _gather_if_rapid(self) -> None:
        since, self._listening_since = self._listening_since, time.monotonic()
        self._pieces += 1
        if self._pieces > EAGER_PIECES and self._listening_since - since < GATHER_SECONDS:
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._listen)

    def _listen(self) -> None:
        self._listening_since = time.monotonic()
        if len(self._body) <= BUFFERED_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()

    async def _more(self) -> None:
        if self._parser is None:
            raise Cut("the server closed the connection")
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)
