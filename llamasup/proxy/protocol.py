"""uvicorn's HTTP protocol, with the bounds that it lacks and with our errors."""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from llamasup.proxy.reply import error_body
from llamasup.proxy.shortcuts import SHORTCUTS, Shortcuts

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 60
UNREAD_SECONDS = 300


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parser = _Parser(self)
        self.url = b""
        self.access_log = False  # or a host on uvicorn would get our requests in its own
        self._head_bytes: int | None = 0  # None once the head is read
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._shortcuts = self.app_state[SHORTCUTS] = Shortcuts(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel("head", "unread")
        self._shortcuts.note_departure()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            room = MAX_HEAD_BYTES - self._head_bytes
            self._head_bytes += len(data)
            if len(data) > room:  # the excess is fine only if it is the body's
                super().data_received(data[:room])
                data = data[room:]
                if (self._head_bytes or 0) > MAX_HEAD_BYTES:
                    self._refuse(
                        431, f"The headers are over {MAX_HEAD_BYTES >> 10} KiB. Send fewer."
                    )
        if not self.transport.is_closing():
            super().data_received(data)
        if self._head_bytes:
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if self._timers:
            self._cancel("head")
        if not self.declines_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.declines_upgrade():
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._shortcuts.is_clear = False
        # Such a client holds a slot, and would not read an error either.
        self._timers["unread"] = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel("unread")
        self._shortcuts.is_clear = not self.transport.is_closing()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(
            400, "The request is not valid HTTP/1.1. Check the client and the URL's scheme."
        )

    def declines_upgrade(self) -> bool:
        if not self.parser.should_upgrade():
            return False
        return dict(self.headers).get(b"upgrade", b"websocket").lower() != b"websocket"

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        self._shortcuts.cycle = cycle
        super()._start_asgi_task(cycle, app)

    def _expect_head(self) -> None:
        if "head" not in self._timers:
            late = f"The request's headers did not arrive within {HEAD_SECONDS} s."
            self._timers["head"] = self.loop.call_later(HEAD_SECONDS, self._refuse, 408, late)

    def _cancel(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            body = error_body(self.url.decode("latin-1"), status, message)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.transport.close()
        else:  # a close would wait for TLS to shut down, while the answer went on being written
            self.transport.abort()


class _Parser(httptools.HttpRequestParser):
    """Declines an offer of HTTP/2 (`Upgrade: h2c`) without losing the request's body.

    Clients such as `curl --http2` make the offer on an ordinary POST. httptools stops at its head,
    and uvicorn would hand us an empty body. So the request is parsed again, without the offer.
    """

    def __init__(self, protocol: HttpProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has it
        self._protocol = protocol

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            protocol = self._protocol
            if not protocol.declines_upgrade():
                raise
            lines = [b"%s %s HTTP/1.1" % (self.get_method(), protocol.url)]
            lines += [b"%s: %s" % header for header in protocol.headers if header[0] != b"upgrade"]
            protocol.parser = _Parser(protocol)
            protocol.parser.feed_data(b"\r\n".join([*lines, b"", data[stop.args[0] :]]))
