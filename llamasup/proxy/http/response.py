"""Writing a response to a client, and failing it in the dialect of its route."""

import json
import time
from collections import deque
from collections.abc import Sequence

from starlette.types import Scope, Send

from llamasup.proxy.dialects.base import Dialect, Json

Headers = list[tuple[bytes, bytes]]

COMMENT = b":\n\n"  # llama-server's own ping
ENDING_WRITES = 4
JSON = "application/json; charset=utf-8"


class HTTPError(Exception):
    """Ends a request with this error. If it is `final`, the SDKs are told not to retry."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        final: bool = False,
        details: Json | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        # These add to the dialect's error object, and may replace its type.
        self._details = details or {}
        self.headers = [(b"retry-after", b"%d" % retry_after)] if status in (429, 503) else []
        if final:
            self.headers.append((b"x-should-retry", b"false"))

    def body(self, dialect: Dialect) -> bytes:
        return json.dumps(dialect.error(self.status, str(self), self._details)).encode()


class WorkerRefusal(HTTPError):
    """A worker's error, for a stream whose headers have gone. It may quote the prompt."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            details = dict(json.loads(body)["error"])
        except (ValueError, KeyError, TypeError):
            details = {}
        text = details.get("message") or f"llama-server answered status {status} without a stream."
        super().__init__(status if status >= 400 else 502, text, details=details)


def is_event_stream(headers: Sequence[tuple[bytes, bytes]]) -> bool:
    return dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")


class ResponseWriter:
    """One response on its way to a client. It can be made to fail at any point."""

    def __init__(self, scope: Scope, send: Send, dialect: Dialect, extra_headers: Headers) -> None:
        self.send = send
        self.status = 0
        self.answered_at = self.written_at = 0.0  # on the monotonic clock
        self.is_finished = False
        # The answer's two ends, which have its id, its counts and its timings.
        self.opening = b""
        self.ending: deque[bytes] = deque(maxlen=ENDING_WRITES)
        self.dialect = dialect
        self._extra_headers = extra_headers
        # A WebSocket's handshake is refused with "websocket.http" messages.
        self._kind = "http" if scope["type"] == "http" else "websocket.http"
        self._headers: Headers = []
        self._ends_an_event = True

    @property
    def started(self) -> bool:
        return self.status != 0

    @property
    def has_answer(self) -> bool:
        """Whether the client has got more than the headers and pings."""
        return self.answered_at != 0

    @property
    def is_between_events(self) -> bool:
        kind = dict(self._headers).get(b"content-type", b"")
        return self._ends_an_event and kind.startswith(self.dialect.stream_type)

    async def start(self, status: int, headers: Headers) -> None:
        self.status = status
        self._headers = headers + self._extra_headers
        head = {"status": status, "headers": self._headers}
        await self.send({"type": f"{self._kind}.response.start", **head})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Return when the client can take more, which is what slows the worker down."""
        self._ends_an_event = data.endswith(self.dialect.separator) and not last
        self.written_at = time.monotonic()
        if not (self.answered_at or data in (self.dialect.ping, COMMENT)):
            self.answered_at, self.opening = self.written_at, data
        self.ending.append(data)
        self.is_finished = last
        await self.send(
            {"type": f"{self._kind}.response.body", "body": data, "more_body": not last}
        )

    async def ping(self) -> None:
        """Send what keeps a stream's connection open, and what its clients ignore."""
        if self.is_between_events:
            await self.write(self.dialect.ping)

    async def whole(
        self, status: int, body: bytes, headers: Headers | None = None, kind: str = JSON
    ) -> None:
        framing = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
        await self.start(status, framing + (headers or []))
        await self.write(body, last=True)

    async def json(self, value: object) -> None:
        await self.whole(200, json.dumps(value).encode(), [(b"cache-control", b"no-store")])

    async def fail(self, error: HTTPError) -> None:
        """Never let a cut answer pass for a whole one: the SDKs accept a stream that just ends."""
        if not self.started:
            await self.whole(error.status, error.body(self.dialect), error.headers)
        elif self.is_between_events:
            await self.write(self.dialect.error_event % error.body(self.dialect), last=True)
        # Otherwise the response stays unfinished, and the HTTP server breaks the transfer.
