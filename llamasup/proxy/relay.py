"""One attempt at a request: passing it to a worker, and its answer on as the bytes arrive."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol
from urllib.parse import parse_qsl

from llamasup.channel import LOCALHOST, Channel, NotSent, request_head
from llamasup.proxy.reply import Headers, Refusal
from llamasup.supervisor.worker import Worker

JOINED_BYTES = 64 << 10  # a smaller body is sent in one piece with its head

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
# We have acted on these. Keys in particular must not reach a process that may log them.
_NOT_FORWARDED = _HOP_BY_HOP | {
    b"host",
    b"content-length",
    b"expect",
    b"authorization",
    b"x-api-key",
    b"origin",
}


class Request:
    def __init__(self, method: str, path: str, query: bytes, headers: Headers) -> None:
        self.method = method
        self.path = path  # as the query, still encoded as the client sent it
        self.route = path.removeprefix("/v1")
        self.query = query
        self.headers = headers

    @property
    def target(self) -> bytes:
        return self.path.encode("latin-1") + (b"?" + self.query if self.query else b"")

    @property
    def is_a_look(self) -> bool:
        """Monitors poll this, which must neither load a model nor keep it loaded."""
        return self.path == "/slots" and self.method == "GET"

    @property
    def conversation(self) -> bytes | None:
        """The id under which the worker keeps a stream, so that its client can resume it."""
        return dict(self.headers).get(b"x-conversation-id")

    def parameter(self, name: str) -> str | None:
        return (
            dict(parse_qsl(self.query.decode(errors="replace"))).get(name) if self.query else None
        )


class Sink(Protocol):
    def start(self, status: int, headers: Headers) -> None: ...
    async def write(self, data: bytes, *, last: bool) -> None: ...
    def offer_a_bypass(self, channel: Channel) -> None:
        """Between two writes. It may have further pieces go to the client around itself."""


def forwarded(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The client's headers that are meant for the worker."""
    return [one for one in headers if one[0] not in _NOT_FORWARDED and one[0][:4] != b"sec-"]


async def relay(
    request: Request,
    body: Sequence[bytes],
    worker: Worker,
    sink: Sink,
    on_begun: Callable[[], None] = lambda: None,
) -> None:
    """Raises NotSent or Cut. Leaving, in whatever way, ends the worker's work on the request.

    `on_begun` is called when the head has come, unless the whole answer came with it.
    """
    size = sum(map(len, body))
    head = request_head(
        request.method, request.target, size, [LOCALHOST, *forwarded(request.headers)]
    )
    try:
        channel = await worker.link.open(
            [head, *body] if size > JOINED_BYTES else [b"".join([head, *body])]
        )
    except NotSent:
        raise
    except OSError as error:
        raise Refusal(503, f"llamasup cannot open a connection: {error.strerror}.") from None
    try:
        await channel.head()
        if not channel.is_complete:
            on_begun()
        sink.start(channel.status, _for_the_client(channel.headers))
        if request.method == "HEAD":  # its length is that of a body that never comes
            return await sink.write(b"", last=True)
        while True:
            data = await channel.read()
            if channel.is_complete:
                return await sink.write(data, last=True)
            await sink.write(data, last=False)
            sink.offer_a_bypass(channel)
    finally:
        # The server reads no other request's body, and would take it for the next request.
        if request.method == "POST" or (request.method == "GET" and not size):
            worker.link.release(channel)
        else:
            channel.close()


def _for_the_client(headers: Headers) -> Headers:
    return [
        one for one in headers if one[0] not in _HOP_BY_HOP and one[0][:15] != b"access-control-"
    ]
