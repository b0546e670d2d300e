"""uvicorn's protocols on our sockets. Its own server would take over signals and logging."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from llamasup.proxy.protocol import HttpProtocol
from llamasup.proxy.sockets import BACKLOG
from llamasup.proxy.websocket import MAX_MESSAGE_BYTES

FLUSH_SECONDS = 2  # for the last errors to reach their clients
POLL_SECONDS = 0.005
FIRST_REQUEST_SECONDS = 0.25  # for a connection that was accepted at the last moment
IDLE_SECONDS = 65  # longer than clients keep a connection, so that it is they who close it


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """It would switch off the access log of a host that runs on uvicorn too."""


class HttpServer:
    def __init__(self, app: ASGIApp, tls: tuple[Path, Path] | None) -> None:
        async def quiet_app(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            except asyncio.CancelledError:  # by `close`, or by the client's leaving
                return  # uvicorn would log it as a fault

        certificate, key = tls or (None, None)
        self._config = _Config(
            quiet_app,
            http=HttpProtocol,
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            lifespan="off",
            proxy_headers=False,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._config.load()
        self._state = ServerState()
        self._servers: list[asyncio.Server] = []

    async def open(self, sockets: Sequence[socket.socket]) -> None:
        for listener in sockets:
            server = await asyncio.get_running_loop().create_server(
                lambda: HttpProtocol(self._config, self._state, {}),
                sock=listener,
                ssl=self._config.ssl,
                backlog=BACKLOG,
            )
            self._servers.append(server)

    async def hand_over(self) -> None:
        """Leave further requests to whoever else holds the sockets."""
        self._stop_accepting()
        await asyncio.sleep(FIRST_REQUEST_SECONDS)
        self._end_connections()

    async def close(self) -> None:
        self._stop_accepting()
        self._end_connections()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                while self._state.connections or self._state.tasks:
                    await asyncio.sleep(POLL_SECONDS)
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)
        for connection in list(self._state.connections):
            connection.transport.abort()

    def _stop_accepting(self) -> None:
        for server in self._servers:
            server.close()

    def _end_connections(self) -> None:
        """Idle ones now, and the others after their answers."""
        for connection in list(self._state.connections):
            connection.shutdown()
