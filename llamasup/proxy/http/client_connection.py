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

from llamasup.conversation.dialects.base import encode
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.routes.table import find_route

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 60
UNREAD_SECONDS = 300

_MALFORMED = "The request is not valid HTTP/1.1. Check the client and the URL's scheme."
_UPGRADE = re.compile(rb"(?i)\nupgrade:[ \t]*([^\r\n]*?)[ \t]*\r?(?=\n)")


class ClientConnection(asyncio.Protocol):
    def __init__(self, inner: asyncio.Protocol, on_close: Callable[[], None]) -> None:
        self.unanswered = 0  # whole requests that have arrived, less those that were answered
        self.is_new = True  # No request has come yet.
        self.heard_at = time.monotonic()
        self.task: asyncio.Task[Any] | None = None  # the one that is answering
        self._inner = inner
        self._on_close = on_close
        self._parser: httptools.HttpRequestParser | None = self._new_parser()
        self._held = b""  # bytes that are held back until their head is complete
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
        if not (self._is_in_a_head or self._is_in_a_body or data.strip(b"\r\n")):
            return  # Blank lines between requests must not stop uvicorn's idle timer.
        self.heard_at = time.monotonic()
        held, self._held, unanswered = self._held + data, b"", self.unanswered
        is_long = len(held) > MAX_HEAD_BYTES and not self._is_in_a_body
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            self._upgrade(held, len(held) - len(data) + stop.args[0])
            return
        except httptools.HttpParserError:
            self._refuse(400, _MALFORMED)
            return
        if is_long and b"\r\n\r\n" not in held[:MAX_HEAD_BYTES]:
            self._refuse(431, f"The headers are over {MAX_HEAD_BYTES >> 10} KiB. Send fewer.")
            return
        if self._is_in_a_head:
            self._expect_a_head()
        # The end of an earlier request must not wait for the rest of the next one's head.
        if self._is_in_a_head and self.unanswered == unanswered:
            self._held = held
        else:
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
        self.is_new, self._is_in_a_head, self._is_in_a_body = False, False, True
        self._cancel_timer("head")

    def on_message_complete(self) -> None:
        self._is_in_a_body = False
        self.unanswered += 1

    def _upgrade(self, data: bytes, end: int) -> None:
        """Pass on a head that ends at `end`, but without any offer other than a WebSocket."""
        assert self._parser is not None
        start = data.rfind(b"%b %b " % (self._parser.get_method(), self._url), 0, end)
        offer = _UPGRADE.search(data, max(start, 0), end)
        if start < 0 or offer is None:
            self._refuse(400, _MALFORMED)
        elif offer[1].lower() == b"websocket":
            self._let_go()  # uvicorn hands the transport to its WebSocket protocol.
            self._inner.data_received(data)
        else:  # Clients such as `curl --http2` make an offer on an ordinary POST.
            self._parser, self.unanswered = self._new_parser(), self.unanswered - 1
            if start:
                self._inner.data_received(data[:start])
            self.data_received(data[start : offer.start()] + data[offer.end() :])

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
            route = find_route(self._url.decode("latin-1").partition("?")[0])
            body = encode(HTTPError(status, message).body(route.error))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.transport.close()
