"""Wires a plan to a fleet and a proxy, and orders their start, their reloads and their stop."""

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator, Callable, Sequence

from llamasup.errors import InputError, LlamasupError
from llamasup.events import Event, Level, Listener, Notice
from llamasup.options import roles
from llamasup.options.model import flag_name
from llamasup.proxy.admin import Admin
from llamasup.proxy.app import ProxyApp
from llamasup.proxy.body import Budget
from llamasup.proxy.http_server import HttpServer
from llamasup.proxy.metrics import Metrics
from llamasup.proxy.sockets import listening, listening_privately
from llamasup.spec.access import Access
from llamasup.spec.fleet import FleetSpec
from llamasup.spec.planner import Planner
from llamasup.supervisor.fleet import Changes, Fleet
from llamasup.supervisor.journal import Journal
from llamasup.system.tasks import in_thread, to_the_end

# They are in use from the start: as sockets, as a TLS context, or as the log.
_FIXED = roles.LOG | {"host", "port", "reuse_port", "api_prefix", "ssl_key_file", "ssl_cert_file"}


class Service:
    def __init__(self, spec: FleetSpec, planner: Planner, listener: Listener) -> None:
        self.url = ""
        self._planner = planner
        self._journal, self._metrics, self._budget = Journal(), Metrics(), Budget()
        self._listener = listener
        self._reloading = asyncio.Lock()
        self.fleet = Fleet(spec, self.tell)
        self._admin = Admin(self.fleet, self._journal, self._metrics, self.reload)
        self.http = HttpServer(self.app(), spec.access.tls)

    def tell(self, event: Event) -> None:
        self._listener(event)
        self._journal.record(event)
        if isinstance(event, Notice):
            self._metrics.record(event)

    def app(self, adjust: Callable[[Access], Access] = lambda access: access) -> ProxyApp:
        return ProxyApp(self.fleet, self._admin, self._metrics, self._budget, adjust)

    async def reload(
        self, dry_run: bool = False, planner: Planner | None = None, *, restart_all: bool = False
    ) -> Changes:
        """Make the plan again, or another one, and apply what has changed."""
        async with self._reloading:
            try:
                planner = planner or self._planner
                spec = await in_thread(lambda emit: planner(emit, self.fleet.spec), self.tell)
                _refuse_changes_that_need_a_restart(self.fleet.spec, spec)
                changes = self.fleet.changes(spec, restart_all=restart_all)
                if not dry_run:
                    await self.fleet.reload(spec, changes)
                    self._planner = planner
                    self.tell(Notice(f"Reloaded: {changes}"))
            except LlamasupError as error:
                if not dry_run:
                    self.tell(Notice(f"The reload failed. {error}", Level.WARNING))
                raise
            return changes


@contextlib.asynccontextmanager
async def serving(
    spec: FleetSpec, planner: Planner, listener: Listener, inherited: Sequence[socket.socket] = ()
) -> AsyncIterator[Service]:
    """Ready on entry, and with every worker reaped on every way out."""
    service = Service(spec, planner, listener)
    stack = contextlib.AsyncExitStack()
    try:
        sockets = inherited or stack.enter_context(listening(spec.access))
        service.url = _url(spec.access, sockets[0])
        servers = {service.http: sockets}
        if path := spec.settings.control_socket:
            control = HttpServer(service.app(_for_its_owner), tls=None)
            servers[control] = [stack.enter_context(listening_privately(path))]
        for server in servers:
            stack.push_async_callback(server.close)
        # The proxy outlasts the workers, so that cut requests get their errors.
        stack.push_async_callback(service.fleet.stop)
        for server, its_sockets in servers.items():
            await server.open(its_sockets)
        await service.fleet.start()
        yield service
    finally:
        await to_the_end(stack.aclose(), if_cancelled=service.fleet.kill)


def _for_its_owner(access: Access) -> Access:
    return dataclasses.replace(access, keys=(), prefix="")


def _refuse_changes_that_need_a_restart(old: FleetSpec, new: FleetSpec) -> None:
    names = sorted(
        name for name in _FIXED if getattr(old.options, name) != getattr(new.options, name)
    )
    flags = [flag_name(name) for name in names]
    if old.settings.control_socket != new.settings.control_socket:
        flags.append("--control-socket")
    if bool(old.catch_all) != bool(new.catch_all):
        raise InputError("A reload cannot go from options to a config, or back. Start anew.")
    if flags:
        advice = "cannot change in a reload, so nothing was changed. Restart the server."
        raise InputError(*(f"{flag} {advice}" for flag in flags))


def _url(access: Access, listener: socket.socket) -> str:
    scheme = "https" if access.tls else "http"
    if listener.family == socket.AF_UNIX:
        return f"{scheme}://localhost{access.prefix}"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(access.hosts[0], access.hosts[0])  # to call
    authority = f"[{host}]" if ":" in host else host
    return f"{scheme}://{authority}:{listener.getsockname()[1]}{access.prefix}"
