"""The connections to one worker."""

import asyncio
import contextlib
import errno
import json
import math
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llamasup.supervisor.worker.connection import Connection, NotSent, request_head

IDLE_SECONDS = 1  # llama-server closes a connection after five
MAX_IDLE = 8
RETRY_SECONDS = 0.001  # The wait between two tries grows from this to the next.
LONGEST_RETRY_SECONDS = 0.05
# macOS refuses a connection to a full backlog just as one to a closed socket.
CLOSED_SOCKET_SECONDS = 1 if sys.platform == "linux" else 30


class Refused(OSError):
    """The worker answered one of our own requests with an error."""

    def __init__(self, answer: bytes) -> None:
        try:
            self.message = str(json.loads(answer)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            self.message = answer[:200].decode(errors="replace")
        super().__init__(f"llama-server answered: {self.message}")


class ConnectionPool:
    def __init__(self, path: Path, on_socket_closed: Callable[[], None], *, reuses: bool) -> None:
        """It `reuses` connections only if the server has threads enough to hold idle ones."""
        self._reuses = reuses
        self._idle: deque[tuple[Connection, float]] = deque()  # each with when it fell idle
        self._sweep: asyncio.TimerHandle | None = None
        self.path = str(path)
        self.transports: set[asyncio.WriteTransport] = set()  # `close` breaks them
        self._on_socket_closed = on_socket_closed
        self._is_closed = self._is_broken = False
        self._has_listened = False
        self._closed_since: float | None = None

    async def open(self, request: Sequence[bytes], below: float = math.inf) -> Connection:
        """Send a request once the worker listens, on a descriptor whose number is `below` that.

        Any OSError other than `NotSent` means a lack of descriptors.
        """
        while self._idle:
            connection, since = self._idle.pop()
            if time.monotonic() - since < IDLE_SECONDS and not connection.transport.is_closing():
                connection.transport.writelines(request)
                return connection
            connection.close()
        sock = await self._connect(below)
        first, *rest = request
        try:
            # Before the socket is wrapped, so that the worker is busy with it meanwhile.
            sent = sock.send(first)
        except OSError:
            sent = 0
        loop = asyncio.get_running_loop()
        transport, connection = await loop.create_unix_connection(
            lambda: Connection(self._forget), sock=sock
        )
        if self._is_broken or transport.is_closing():
            transport.abort()
        else:
            self.transports.add(transport)
            if rest or sent < len(first):
                transport.writelines([first[sent:], *rest])
        return connection

    def release(self, connection: Connection) -> None:
        """Keep a connection for reuse, or close it, which cancels an unfinished request."""
        has_room = self._reuses and len(self._idle) < MAX_IDLE and not self._is_closed
        if has_room and connection.is_reusable:
            connection.reset()
            self._idle.append((connection, time.monotonic()))
            if self._sweep is None:
                self._sweep = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_idle)
        else:
            connection.close()

    async def request(
        self, path: str, seconds: float | None, body: bytes | None = None, method: str = "GET"
    ) -> bytes:
        """With a body, it is a POST. Whatever goes wrong is an OSError."""
        head = request_head(method if body is None else "POST", path.encode(), len(body or b""))
        async with asyncio.timeout(seconds):
            with contextlib.closing(await self.open([head + (body or b"")])) as connection:
                answer = await connection.read_all()
        if connection.status not in (200, 204):
            raise Refused(answer)
        return answer

    async def request_json(self, path: str, seconds: float | None, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        return json.loads(await self.request(path, seconds, data))

    async def check_listening(self) -> None:
        """Return once the worker accepts a connection, has ended, or was reported as deaf."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(2 * CLOSED_SOCKET_SECONDS):
                (await self._connect(math.inf)).close()

    def refuse_more(self) -> None:
        self._is_closed = True
        self._close_idle()

    def close(self) -> None:
        """Break all connections. With one open, a server that is told to stop would not exit."""
        self._is_broken = True
        self.refuse_more()
        for transport in list(self.transports):
            transport.abort()

    async def _connect(self, below: float) -> socket.socket:
        began = time.monotonic()
        while not self._is_closed:
            # By hand, since asyncio takes a full backlog for a connection in progress.
            sock = socket.socket(socket.AF_UNIX)
            try:
                if sock.fileno() >= below:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                sock.setblocking(False)
                sock.connect(self.path)
            except OSError as error:
                sock.close()
                if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                    self._note_closed_socket()
                elif not isinstance(error, BlockingIOError):  # that one is a full backlog
                    raise
            else:
                self._has_listened, self._closed_since = True, None
                return sock
            waited = time.monotonic() - began
            await asyncio.sleep(min(max(RETRY_SECONDS, waited / 20), LONGEST_RETRY_SECONDS))
        raise NotSent("the worker has ended")

    def _close_idle(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._sweep = None
        while self._idle:
            self._idle.pop()[0].close()

    def _note_closed_socket(self) -> None:
        """Report a worker that has closed its socket, as after a signal, but lives on."""
        if self._has_listened:
            self._closed_since = self._closed_since or time.monotonic()
            if time.monotonic() - self._closed_since > CLOSED_SOCKET_SECONDS:
                self._on_socket_closed()

    def _forget(self, connection: Connection) -> None:
        self.transports.discard(connection.transport)
