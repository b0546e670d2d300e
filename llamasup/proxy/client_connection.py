"""One client's connection: uvicorn's HTTP protocol, behind the bounds that it lacks.

uvicorn puts no limit on a request's head or on a client that stops reading, answers malformed
requests in plain text, and loses the body of one that offers HTTP/2. So a parser of our own follows
the framing, and uvicorn gets only whole heads that it can handle.
"""

import asyncio
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import httptools

from llamasup.proxy.dialects import find_route
from llamasup.proxy.response import HTTPError

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 60
UNREAD_SECONDS = 300

_UPGRADE = re.compile(rb"(?i)\nupgrade:[ \t]*([^\r\n]*?)[ \t]*\r?(?=\n)")


class ClientConnection(asyncio.Protocol):
    def __init__(self, inner: asyncio.Protocol, on_close: Callable[[], None]) -> None:
        self.unanswered = 0  # whole requests that have arrived, less those that were answered
        self.heard_at = time.monotonic()
        self.task: asyncio.Task[Any] | None = None  # the one that is answering
        self._inner = inner
        self._on_close = on_close
        self._parser: httptools.HttpRequestParser | None = self._new_parser()
        self._held = b""  # It ends in the middle of a head.
        self._is_in_a_head = True
        self._url = b""
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)
        self._expect_a_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._let_go()
        self._inner.connection_lost(exc)
        if self.task and self.unanswered > 1:  # uvicorn tells only the last pipelined request.
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        self.heard_at = time.monotonic()
        held, unanswered = self._held + data, self.unanswered
        is_long = len(held) > MAX_HEAD_BYTES and not self._is_in_a_body
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            if (offer := _UPGRADE.search(held)) and offer[1].lower() != b"websocket":
                # Clients such as `curl --http2` make this offer on an ordinary POST.
                self._parser, self._held, self.unanswered = self._new_parser(), b"", unanswered
                self.data_received(held[: offer.start()] + held[offer.end() :])
                return
            if offer:
                self._let_go()  # uvicorn hands the transport to its WebSocket protocol.
        except httptools.HttpParserError:
            self._refuse(400, "The request is not valid HTTP/1.1. Check the client and the URL.")
            return
        if is_long and b"\r\n\r\n" not in held[:MAX_HEAD_BYTES]:
            self._refuse(431, f"The headers are over {MAX_HEAD_BYTES >> 10} KiB. Send fewer.")
        elif self._is_in_a_head:
            self._held = held
            self._expect_a_head()
        else:
            self._held = b""
            self._inner.data_received(held)

    def pause_writing(self) -> None:
        self._inner.pause_writing()
        # Such a client would not read an error either.
        self._start_timer("unread", UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel_timer("unread")
        self._inner.resume_writing()

    def on_message_begin(self) -> None:
        self._is_in_a_head, self._url = True, b""

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_headers_complete(self) -> None:
        self._is_in_a_head, self._is_in_a_body = False, True
        self._cancel_timer("head")

    def on_message_complete(self) -> None:
        self._is_in_a_body = False
        self.unanswered += 1

    def _new_parser(self) -> httptools.HttpRequestParser:
        self._is_in_a_body = False
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has it
        return parser

    def _expect_a_head(self) -> None:
        late = f"The request's headers did not arrive within {HEAD_SECONDS} s."
        self._start_timer("head", HEAD_SECONDS, lambda: self._refuse(408, late))

    def _start_timer(self, name: str, seconds: float, act: Callable[[], None]) -> None:
        if name not in self._timers:
            self._timers[name] = asyncio.get_running_loop().call_later(seconds, act)

    def _cancel_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def _let_go(self) -> None:
        for name in list(self._timers):
            self._cancel_timer(name)
        self._parser = None  # It refers back to us.
        self._on_close()

    def _refuse(self, status: int, message: str) -> None:
        if self.task and self.unanswered > 0:
            self.transport.abort()  # An earlier request's answer may be half written.
        elif not self.transport.is_closing():
            dialect, _ = find_route(self._url.decode("latin-1").partition("?")[0])
            body = HTTPError(status, message).body(dialect)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.transport.close()
