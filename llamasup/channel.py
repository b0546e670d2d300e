"""One HTTP connection, with one request on it at a time.

For where httpx will not do: it costs a millisecond for a request and a tenth of one for a token,
and it spins on the full backlog of a frozen worker.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import cast

import httptools

LOCALHOST = (b"host", b"localhost")
BUFFERED_BYTES = 64 << 10  # beyond this, the server waits for whoever reads its answer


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


class Channel(asyncio.Protocol):
    def __init__(self, on_close: Callable[["Channel"], None]) -> None:
        self.status = 0  # once the whole head is here
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_complete = False
        self._is_kept_alive = False  # by the server, once the answer is complete
        self._on_close = on_close
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body = b""
        self._latest = b""  # the last few bytes, as they came
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_reusable(self) -> bool:
        """Its answer has been read to the last byte, so none of it can begin the next one."""
        # After an error, the server may not have read the whole request.
        return self._is_kept_alive and self.status == 200 and not self._body

    async def head(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """What has come of the body. `is_complete` then tells whether that was the last."""
        while not (self._body or self.is_complete):
            await self._more()
        body, self._body = self._body, b""
        if len(body) > BUFFERED_BYTES:
            self._read_on()
        return body

    async def read_all(self) -> bytes:
        pieces = [await self.read()]
        while not self.is_complete:
            pieces.append(await self.read())
        return b"".join(pieces)

    def has_read_up_to(self, mark: bytes) -> bool:
        """Nothing waits to be read, and these four bytes came last, framing included."""
        return self._latest == mark and not (self._body or self.transport.is_closing())

    def rest(self, seconds: float) -> None:
        """Take what comes meanwhile in one piece."""
        self.transport.pause_reading()
        asyncio.get_running_loop().call_later(seconds, self._read_on)

    def reset(self) -> None:
        """For another request."""
        self.status, self.headers = 0, []
        self.is_complete = self._is_kept_alive = False

    def close(self) -> None:
        """This is what cancels a request."""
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
        self._latest = data[-4:]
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
        assert self._parser is not None
        self.is_complete, self._is_kept_alive = True, self._parser.should_keep_alive()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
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
