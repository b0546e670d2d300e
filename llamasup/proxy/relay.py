"""One attempt at a request: passing it to a worker, and its answer on as the bytes arrive."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import parse_qsl

import httptools

from llamasup.proxy.reply import Headers, Refusal
from llamasup.supervisor.worker import Worker

READ_BYTES = 64 << 10

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
# We have acted on these. Keys in particular must not reach a process that may log them.
_SPENT = {b"host", b"content-length", b"expect", b"authorization", b"x-api-key", b"origin"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # as the query, still encoded as the client sent it
    query: bytes
    headers: Headers

    @property
    def route(self) -> str:
        return self.path.removeprefix("/v1")

    @property
    def target(self) -> bytes:
        return self.path.encode("latin-1") + (b"?" + self.query if self.query else b"")

    @property
    def conversation(self) -> bytes | None:
        """The id under which the worker keeps a stream, so that its client can resume it."""
        return dict(self.headers).get(b"x-conversation-id")

    def parameter(self, name: str) -> str | None:
        return (
            dict(parse_qsl(self.query.decode(errors="replace"))).get(name) if self.query else None
        )


class Sink(Protocol):
    async def start(self, status: int, headers: Headers) -> None: ...
    async def write(self, data: bytes, *, last: bool) -> None: ...


class NotSent(Exception):
    """The worker ended before it saw the request."""


class Cut(Exception):
    """The answer broke off."""


def forwarded(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The client's headers that are meant for the worker."""
    return [
        (name, value)
        for name, value in headers
        if name not in _HOP_BY_HOP and name not in _SPENT and not name.startswith(b"sec-")
    ]


async def relay(request: Request, body: list[bytes], worker: Worker, sink: Sink) -> None:
    """On a connection of its own. Closing that is what cancels the request."""
    try:
        connection = await worker.connect()
    except OSError as error:
        raise Refusal(503, f"llamasup cannot open a connection: {error.strerror}.") from None
    if connection is None:
        raise NotSent
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    try:
        if worker.has_ended:
            raise NotSent
        with worker.tracking(writer.transport):
            writer.writelines([_head(request, sum(map(len, body))), *body])
            await _pass_answer(reader, sink, head_only=request.method == "HEAD")
    except (OSError, httptools.HttpParserError):
        raise Cut from None
    finally:
        writer.transport.abort()


def _head(request: Request, size: int) -> bytes:
    headers = [(b"host", b"localhost"), (b"connection", b"close"), *forwarded(request.headers)]
    if size or request.method not in ("GET", "HEAD"):
        headers.append((b"content-length", b"%d" % size))
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.target)]
    return b"\r\n".join([*lines, *(b"%s: %s" % header for header in headers), b"", b""])


async def _pass_answer(reader: asyncio.StreamReader, sink: Sink, head_only: bool) -> None:
    answer = _Answer()
    parser = httptools.HttpResponseParser(answer)
    started = False
    while not answer.complete:
        # The reader stops taking from the socket while its small buffer is full.
        if not (data := await reader.read(READ_BYTES)):
            raise Cut
        parser.feed_data(data)
        if answer.has_head and not started:
            started = True
            answer.complete |= head_only  # its length is that of a body that never comes
            await sink.start(parser.get_status_code(), answer.headers)
        if answer.body or answer.complete:
            body = b"".join(answer.body)
            answer.body.clear()
            await sink.write(body, last=answer.complete)


class _Answer:
    """Collects what httptools finds."""

    def __init__(self) -> None:
        self.headers: Headers = []
        self.body: list[bytes] = []
        self.has_head = False
        self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name not in _HOP_BY_HOP and not name.startswith(b"access-control-"):
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_body(self, body: bytes) -> None:
        self.body.append(body)

    def on_message_complete(self) -> None:
        self.complete = True
