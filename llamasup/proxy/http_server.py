"""uvicorn, embedded: it parses clients' HTTP, and leaves signals and logging to its host."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Generator

import uvicorn
from starlette.types import ASGIApp

from llamasup.checks.access import Access
from llamasup.proxy.protocol import HttpProtocol
from llamasup.proxy.websocket import MAX_MESSAGE_BYTES

FLUSH_SECONDS = 2  # for the last errors to reach their clients


class _Embedded(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield


@contextlib.asynccontextmanager
async def http_server(
    app: ASGIApp, sockets: list[socket.socket], access: Access
) -> AsyncIterator[None]:
    certificate, key = access.tls or (None, None)
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,  # the worker's own passes through
        date_header=False,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server = _Embedded(config)
    serving = asyncio.create_task(server.serve(sockets))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
