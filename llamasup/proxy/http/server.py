"""Accepting clients, as far as our descriptors allow, and serving them with uvicorn's protocols.

uvicorn's own server would take over signals, and would accept until no descriptor is left.
Here a client that is one too many gets one from the reserve, just long enough to be told so.
"""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from llamasup.plan.access import Tls
from llamasup.proxy.http.client_connection import ClientConnection
from llamasup.proxy.relay.websocket import MAX_MESSAGE_BYTES
from llamasup.proxy.traffic import OVERFLOW
from llamasup.system import descriptors

FLUSH_SECONDS = 2  # for the last errors to reach their clients
POLL_SECONDS = 0.005
FIRST_REQUEST_SECONDS = 3  # for a connection that was accepted at the last moment
IDLE_SECONDS = 65  # longer than clients keep a connection, so that it is they who close it
ACCEPTED_AT_ONCE = 8  # in one turn of the event loop, so that a burst holds up no stream or probe
# These apply while descriptors are short.
OVERFLOW_SECONDS = 3  # for an overflow connection to get its answer
SILENT_SECONDS = 2  # A connection with no request is closed after this, to make room.


class HttpServer:
    def __init__(
        self, app: ASGIApp, tls: Callable[[], Tls | None], *, uses_the_reserve: bool = False
    ) -> None:
        """`tls` is asked for each connection, since a reload may renew the certificate."""
        self._config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            lifespan="off",
            log_config=None,  # uvicorn would replace the logging setup of our host.
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._config.load()
        self._app = app
        self._tls = tls
        self._uses_the_reserve = uses_the_reserve
        # This server is never run. Its protocols register their connections and tasks with it.
        self._state = uvicorn.Server(self._config).server_state
        self._listeners: list[socket.socket] = []
        self._clients: dict[socket.socket, ClientConnection] = {}
        self._overflow: set[socket.socket] = set()
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}

    def open(self, listeners: Sequence[socket.socket]) -> None:
        self._listeners = list(listeners)
        for listener in listeners:
            listener.setblocking(False)
            self._listen(listener)

    async def hand_over(self) -> None:
        """Leave further clients to whoever else holds the sockets, but fail none we accepted."""
        self._stop_accepting()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_REQUEST_SECONDS):
                while self._handshakes or any(one.is_new for one in self._clients.values()):
                    await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(POLL_SECONDS)  # The last of those requests have yet to be admitted.
        self._end_connections()

    async def close(self) -> None:
        self._stop_accepting()
        self._end_connections()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                while self._state.connections or self._state.tasks:
                    await asyncio.sleep(POLL_SECONDS)
        tasks = [*self._state.tasks, *self._handshakes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for connection in list(self._state.connections):
            connection.transport.abort()

    def _listen(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener.fileno())
        loop.call_later(10 * POLL_SECONDS, self._listen, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(ACCEPTED_AT_ONCE):
            if len(self._overflow) > descriptors.reserved() // 4:
                return self._pause(listener)  # Further clients wait in the kernel's backlog.
            try:
                sock, _ = listener.accept()
            except BlockingIOError:
                return None
            except OSError:  # There is no descriptor at all, or the client has left.
                return self._pause(listener)
            self._handshakes[sock] = asyncio.create_task(self._connect(sock))
            if sock.fileno() >= descriptors.limit_for_clients() and not self._uses_the_reserve:
                if self._close_silent_connections():
                    return self._pause(listener)  # This one takes the place of one of those.
                self._overflow.add(sock)
                asyncio.get_running_loop().call_later(OVERFLOW_SECONDS, self._abort, sock)
        return None

    async def _connect(self, sock: socket.socket) -> None:
        def forget() -> None:
            self._clients.pop(sock, None)
            self._overflow.discard(sock)

        # uvicorn copies this into each request's scope.
        state: dict[str, Any] = {"socket": sock, OVERFLOW: sock in self._overflow}
        protocol: Any = self._config.http_protocol_class
        inner = protocol(config=self._config, server_state=self._state, app_state=state)
        inner.access_log = False  # A host that runs on uvicorn would get our requests in its own.
        self._clients[sock] = client = ClientConnection(inner, forget)
        try:
            if sock.family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            loop, tls = asyncio.get_running_loop(), self._tls()
            context = tls.context if tls else None
            await loop.connect_accepted_socket(lambda: client, sock, ssl=context)
        except (OSError, asyncio.CancelledError):  # The client left, or its TLS handshake failed.
            forget()
            sock.close()
        finally:
            del self._handshakes[sock]

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        sock = scope["state"]["socket"]
        client = self._clients.get(sock)
        scope[OVERFLOW] = is_overflow = scope["state"][OVERFLOW]
        if client:
            client.task = asyncio.current_task()
        try:
            # To close a connection with unread data would reset it, and lose the answer.
            while is_overflow and (await receive()).get("more_body"):
                pass
            await self._app(scope, receive, _closing(send) if is_overflow else _corked(send, sock))
        except asyncio.CancelledError:  # uvicorn would log it as a fault.
            return
        finally:
            if client:
                client.unanswered -= 1
                client.heard_at = time.monotonic()
                client.task = None if client.task is asyncio.current_task() else client.task

    def _close_silent_connections(self) -> bool:
        """Return whether there were any."""
        long_ago = time.monotonic() - SILENT_SECONDS
        silent = [
            sock
            for sock, client in self._clients.items()
            if client.unanswered <= 0 and client.heard_at < long_ago
        ]
        for sock in silent:
            self._abort(sock, flush=True)
        return bool(silent)

    def _abort(self, sock: socket.socket, *, flush: bool = False) -> None:
        if handshake := self._handshakes.get(sock):
            handshake.cancel()
        elif client := self._clients.pop(sock, None):
            (client.transport.close if flush else client.transport.abort)()

    def _stop_accepting(self) -> None:
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners.pop().fileno())

    def _end_connections(self) -> None:
        """Close the idle ones now, and the others after their answers."""
        for connection in list(self._state.connections):
            connection.shutdown()


def _closing(send: Send) -> Send:
    async def send_and_close(message: Any) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"connection", b"close")]
        await send(message)

    return send_and_close


def _corked(send: Send, sock: socket.socket) -> Send:
    """Have a head leave in one packet with the first of its body, so that the client wakes once."""
    if sys.platform != "linux" or sock.family == socket.AF_UNIX:
        return send
    is_corked = False

    def cork(on: bool) -> None:
        nonlocal is_corked
        is_corked = on
        with contextlib.suppress(OSError):  # The connection is closed.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)

    async def send_corked(message: Any) -> None:
        if is_a_head := message["type"] == "http.response.start":
            cork(True)
        await send(message)
        if is_corked and not is_a_head:
            cork(False)

    return send_corked
