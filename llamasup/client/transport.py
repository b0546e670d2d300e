"""An httpx transport that reads streams cheaply.

httpx's own spends some 100 µs on each token, in anyio and h11. Here a stream has a connection of
its own, and httptools reads it. All other requests go httpx's way.
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator

import httpx

from llamasup.channel import Channel, Cut, request_head

LEAN = "llamasup.lean"  # the extension that marks a request as a stream's
_WRITTEN_ANEW = (b"connection", b"content-length")


class Transport(httpx.AsyncHTTPTransport):
    def __init__(
        self, tls: ssl.SSLContext | None, socket: str | None, limits: httpx.Limits
    ) -> None:
        super().__init__(verify=tls or False, uds=socket, limits=limits)
        self._tls = tls
        self._socket = socket
        self._streams: set[Channel] = set()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if not request.extensions.get(LEAN):
            return await super().handle_async_request(request)
        timeouts = request.extensions["timeout"]
        channel = await self._connect(request.url, timeouts["connect"])
        self._streams.add(channel)
        body = _Body(channel, timeouts["read"])
        headers = [one for one in request.headers.raw if one[0].lower() not in _WRITTEN_ANEW]
        head = request_head(request.method, request.url.raw_path, len(request.content), headers)
        try:
            channel.transport.write(head + request.content)
            await channel.head()
        except BaseException as error:
            await body.aclose()
            if isinstance(error, Cut):
                raise body.explain(error) from error
            raise
        return httpx.Response(channel.status, headers=channel.headers, stream=body)

    async def aclose(self) -> None:
        for channel in list(self._streams):
            channel.close()
        await super().aclose()

    async def _connect(self, url: httpx.URL, seconds: float | None) -> Channel:
        loop, channel = asyncio.get_running_loop(), Channel(self._streams.discard)
        tls, name = self._tls, url.host if self._tls else None
        try:
            async with asyncio.timeout(seconds):
                if self._socket:
                    await loop.create_unix_connection(
                        lambda: channel, self._socket, ssl=tls, server_hostname=name
                    )
                else:
                    port = url.port or (443 if tls else 80)
                    await loop.create_connection(lambda: channel, url.host, port, ssl=tls)
        except OSError as error:
            raise httpx.ConnectError(str(error) or "it timed out") from error
        return channel


class _Body(httpx.AsyncByteStream):
    def __init__(self, channel: Channel, patience: float | None) -> None:
        self._channel = channel
        self._patience = patience
        self._waiting_since: float | None = time.monotonic()
        self._has_timed_out = False
        self._timer: asyncio.TimerHandle | None = None
        self._check_silence()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        channel, is_last = self._channel, False
        try:
            while not is_last:
                self._waiting_since = time.monotonic()
                data = await channel.read()
                self._waiting_since, is_last = None, channel.is_complete
                yield data
        except Cut as error:
            raise self.explain(error) from error

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._channel.close()

    def explain(self, error: Cut) -> httpx.TransportError:
        if self._has_timed_out:
            return httpx.ReadTimeout(f"nothing came for {self._patience:g} s")
        return httpx.ReadError(str(error))

    def _check_silence(self) -> None:
        """One timer for the whole stream, since one for each token would cost as much as it."""
        if self._patience is not None:
            silence = time.monotonic() - (self._waiting_since or time.monotonic())
            if silence >= self._patience:
                self._has_timed_out = True
                self._channel.close()
            else:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(self._patience - silence, self._check_silence)
