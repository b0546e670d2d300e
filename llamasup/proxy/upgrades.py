"""Declining an offer of HTTP/2 (`Upgrade: h2c`) without losing the request's body.

Clients such as `curl --http2` make the offer on an ordinary POST. httptools stops at its head,
and uvicorn would hand us an empty body. So the request is parsed again, without the offer.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parser = _Parser(self)

    def declines_upgrade(self) -> bool:
        if not self.parser.should_upgrade():
            return False
        return dict(self.headers).get(b"upgrade", b"websocket").lower() != b"websocket"

    def on_headers_complete(self) -> None:
        if not self.declines_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.declines_upgrade():
            super().on_message_complete()


class _Parser(httptools.HttpRequestParser):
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
