"""Wires a plan to a worker and a proxy, and orders their shutdown."""

import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from llamasup.checks.plan import Plan
from llamasup.events import Listener
from llamasup.proxy.app import ProxyApp
from llamasup.proxy.http_server import http_server
from llamasup.proxy.sockets import listening
from llamasup.supervisor.model import Model
from llamasup.supervisor.worker import Worker


@dataclass(frozen=True)
class Server:
    url: str
    socket_file: str | None  # where the URL leads, if the first address is a Unix socket
    model: Model


@contextlib.asynccontextmanager
async def serving(plan: Plan, listener: Listener) -> AsyncIterator[Server]:
    """Ready on entry. On every way out the worker is stopped and reaped."""
    with listening(plan.access) as sockets:
        first = sockets[0].getsockname()
        url = _url(plan, sockets[0])
        model = Model(Worker(plan, listener))
        # The proxy outlasts the worker, so that cut requests get their errors.
        async with http_server(ProxyApp(model, plan.access), sockets, plan.access):
            try:
                await model.start()
                yield Server(url, first if isinstance(first, str) else None, model)
            finally:
                await model.stop()


def _url(plan: Plan, listener: socket.socket) -> str:
    scheme = "https" if plan.access.tls else "http"
    if listener.family == socket.AF_UNIX:
        return f"{scheme}://localhost{plan.access.prefix}"
    host = plan.access.hosts[0]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # an address that one can call
    authority = f"[{host}]" if ":" in host else host
    return f"{scheme}://{authority}:{listener.getsockname()[1]}{plan.access.prefix}"
