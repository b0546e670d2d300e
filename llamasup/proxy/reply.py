"""What we say to clients ourselves, in the dialect of the route that they called."""

import json
import time
from collections.abc import Sequence

from starlette.types import Scope, Send

from llamasup.proxy.shortcuts import take_shortcuts

Headers = list[tuple[bytes, bytes]]

JSON = "application/json; charset=utf-8"

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    502: "server_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 502: "api_error", 503: "api_error"}


class Refusal(Exception):
    """Ends a request with this error. If it is `final`, the SDKs are told not to retry."""

    def __init__(self, status: int, message: str, *, final: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.headers = [(b"retry-after", b"1")] if status == 503 else []
        if final:
            self.headers.append((b"x-should-retry", b"false"))


def error_body(path: str, status: int, message: str) -> bytes:
    if _is_anthropic(path):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode()
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return json.dumps({"error": {"code": status, "message": message, "type": kind}}).encode()


def is_event_stream(headers: Sequence[tuple[bytes, bytes]]) -> bool:
    return dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")


def _is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


class Reply:
    """One response on its way to a client. It knows how to fail at any point."""

    def __init__(self, scope: Scope, send: Send, path: str, extra_headers: Headers) -> None:
        self._send = send
        self.shortcuts = take_shortcuts(scope)
        self._path = path
        self._extra_headers = extra_headers
        # A WebSocket's handshake is refused with "websocket.http" messages.
        self._kind = "http" if scope["type"] == "http" else "websocket.http"
        self.status = 0
        self.started_at = 0.0  # on the monotonic clock
        self._headers: Headers = []
        self._has_written = False
        self._between_events = True

    @property
    def started(self) -> bool:
        return self.status != 0

    @property
    def is_between_events(self) -> bool:
        return self._between_events and is_event_stream(self._headers)

    def start(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        """The head goes out with the first `write`."""
        self.status, self.started_at = status, time.monotonic()
        self._headers = [*headers, *self._extra_headers]

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Returns when the client can take more, which is what slows the worker down."""
        self._between_events = data.endswith(b"\n\n") and not last
        if not self._has_written:
            self._has_written = True
            if self.shortcuts and self.shortcuts.begin(self.status, self._headers, data, last=last):
                return
            head = {"status": self.status, "headers": self._headers}
            await self._send({"type": f"{self._kind}.response.start", **head})
        await self._send(
            {"type": f"{self._kind}.response.body", "body": data, "more_body": not last}
        )

    async def ping(self) -> None:
        """A comment, which keeps a stream's connection open and which clients ignore."""
        if self.is_between_events:
            await self.write(b":\n\n")

    async def whole(
        self, status: int, body: bytes, headers: Headers | None = None, kind: str = JSON
    ) -> None:
        framing = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
        self.start(status, framing + (headers or []))
        await self.write(body, last=True)

    async def json(self, value: object) -> None:
        await self.whole(200, json.dumps(value).encode(), [(b"cache-control", b"no-store")])

    async def fail(self, refusal: Refusal) -> None:
        """Never lets a cut answer pass for a whole one: the SDKs accept a stream that just ends."""
        body = error_body(self._path, refusal.status, str(refusal))
        if not self.started:
            await self.whole(refusal.status, body, refusal.headers)
        elif self.is_between_events:
            name = b"event: error\n" if _is_anthropic(self._path) else b""
            await self.write(b"%sdata: %s\n\n" % (name, body), last=True)
        # Otherwise the response stays unfinished, and the HTTP server breaks the transfer.
