"""The way to one worker: its socket, and the connections that are open on it."""

import asyncio
import contextlib
import json
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llamasup.channel import Channel, NotSent, request_head

IDLE_SECONDS = 1  # llama-server closes a connection after five
MAX_IDLE = 8
RETRY_SECONDS = 0.001  # it grows to the next
LONGEST_RETRY_SECONDS = 0.05
# macOS refuses a connection to a full backlog just as one to a closed socket.
DEAF_SECONDS = 1 if sys.platform == "linux" else 30


class Refused(OSError):
    """The worker answered one of our own requests with an error."""


class Link:
    def __init__(self, path: Path, on_deaf: Callable[[], None], *, reuses: bool) -> None:
        """Only the pin `reuses` connections: an older server has few threads to hold them."""
        self._reuses = reuses
        self._idle: deque[tuple[Channel, float]] = deque()  # each with when it fell idle
        self._sweep: asyncio.TimerHandle | None = None
        self.path = str(path)
        self.transports: set[asyncio.WriteTransport] = set()  # `close` breaks them
        self._on_deaf = on_deaf
        self._is_closed = self._is_broken = False
        self._has_listened = False
        self._deaf_since: float | None = None

    async def open(self, request: Sequence[bytes]) -> Channel:
        """Send it once the worker listens. Any OSError but ours is a lack of descriptors."""
        while self._idle:
            channel, since = self._idle.pop()
            if time.monotonic() - since < IDLE_SECONDS and not channel.transport.is_closing():
                channel.transport.writelines(request)
                return channel
            channel.close()
        connection = await self._connect()
        first, *rest = request
        try:
            # Before the socket is wrapped, so that the worker is busy with it meanwhile.
            sent = connection.send(first)
        except OSError:
            sent = 0
        loop = asyncio.get_running_loop()
        transport, channel = await loop.create_unix_connection(
            lambda: Channel(self._forget), sock=connection
        )
        if self._is_broken or transport.is_closing():
            transport.abort()
        else:
            self.transports.add(transport)
            if rest or sent < len(first):
                transport.writelines([first[sent:], *rest])
        return channel

    def release(self, channel: Channel) -> None:
        """If its answer is not complete, this is what cancels the request."""
        has_room = self._reuses and len(self._idle) < MAX_IDLE and not self._is_closed
        if has_room and channel.is_reusable:
            channel.reset()
            self._idle.append((channel, time.monotonic()))
            if self._sweep is None:
                self._sweep = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_idle)
        else:
            channel.close()

    async def ask(self, path: str, seconds: float | None, body: bytes | None = None) -> bytes:
        """A GET, or a POST of this body. Whatever goes wrong is an OSError."""
        head = request_head("GET" if body is None else "POST", path.encode(), len(body or b""))
        async with asyncio.timeout(seconds):
            with contextlib.closing(await self.open([head + (body or b"")])) as channel:
                answer = await channel.read_all()
        if channel.status != 200:
            raise Refused(f"llama-server answered {answer[:200].decode(errors='replace')}")
        return answer

    async def ask_json(self, path: str, seconds: float | None, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        return json.loads(await self.ask(path, seconds, data))

    def refuse_more(self) -> None:
        self._is_closed = True
        self._close_idle()

    def close(self) -> None:
        """A server that is told to stop would neither answer its requests nor exit."""
        self._is_broken = True
        self.refuse_more()
        for transport in list(self.transports):
            transport.abort()

    async def _connect(self) -> socket.socket:
        began = time.monotonic()
        while not self._is_closed:
            # By hand, since asyncio takes a full backlog for a connection in progress.
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.setblocking(False)
                connection.connect(self.path)
            except OSError as error:
                connection.close()
                if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                    self._note_deafness()
                elif not isinstance(error, BlockingIOError):  # that one is a full backlog
                    raise
            else:
                self._has_listened, self._deaf_since = True, None
                return connection
            waited = time.monotonic() - began
            await asyncio.sleep(min(max(RETRY_SECONDS, waited / 20), LONGEST_RETRY_SECONDS))
        raise NotSent("the worker has ended")

    def _close_idle(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._sweep = None
        while self._idle:
            self._idle.pop()[0].close()

    def _note_deafness(self) -> None:
        """After a signal from outside, it closes its socket but may live on."""
        if self._has_listened:
            self._deaf_since = self._deaf_since or time.monotonic()
            if time.monotonic() - self._deaf_since > DEAF_SECONDS:
                self._on_deaf()

    def _forget(self, channel: Channel) -> None:
        self.transports.discard(channel.transport)
