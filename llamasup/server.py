"""Wires a plan to a model and a proxy, and orders their shutdown."""

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NoReturn

from llamasup.binary.locate import describe, obtain_server
from llamasup.checks.plan import Plan, make_plan
from llamasup.errors import InputError, ServerError
from llamasup.events import Level, Listener, Notice, log_event
from llamasup.options.model import Options, flag_name
from llamasup.options.roles import PROXY
from llamasup.options.settings import Settings, read_settings
from llamasup.proxy.app import ProxyApp
from llamasup.proxy.http_server import http_server
from llamasup.proxy.sockets import listening
from llamasup.supervisor.model import Model


class Server:
    """A running llamasup, as `serve` gives it."""

    def __init__(self, url: str, model: Model) -> None:
        self.url = url
        self._model = model

    async def wait(self) -> NoReturn:
        """Raise ServerError, with the diagnosis, if llamasup ever gives up on the model."""
        await self._model.watch()

    async def reload(self, options: Options) -> None:
        """Serve with these options from now on. No request is lost.

        If they are wrong (InputError) or cannot load (ServerError), the old ones go on serving.
        """
        old = self._model.plan
        if options.port is None:
            options = options.replace(port=old.options.port)
        if fixed := sorted(
            name for name in PROXY if getattr(options, name) != getattr(old.options, name)
        ):
            advice = "belongs to the proxy, which a reload leaves as it is. Start a new server."
            raise InputError(*(f"{flag_name(name)} {advice}" for name in fixed))
        await self._model.reload(await _checked(options, old.settings))


@contextlib.asynccontextmanager
async def serve(
    options: Options,
    *,
    server: Path | str | None = None,
    allow_cpu: bool = False,
    allowed_hosts: Sequence[str] = (),
    drain_timeout: float = Settings.drain_timeout,
    hang_timeout: float | None = None,
    keep_cache: int | str = 0,
    replay: bool = True,
) -> AsyncIterator[Server]:
    """Serve a model, on a free port unless `options` names one. It is ready on entry.

    The keywords are `llamasup run`'s own options. On every way out the workers are reaped; on an
    ordinary one, running requests may finish first. Events go to the logger "llamasup".
    """
    given = {
        "--server": server,
        "--allowed-hosts": allowed_hosts
        if isinstance(allowed_hosts, str)
        else ",".join(allowed_hosts) or None,
        "--drain-timeout": drain_timeout,
        "--hang-timeout": hang_timeout,
        "--keep-cache": keep_cache,
    }
    settings, faults = read_settings(
        {name: [str(value)] for name, value in given.items() if value is not None}
    )
    if faults:
        raise InputError(*faults)
    settings = dataclasses.replace(settings, allow_cpu=allow_cpu, replay=replay)
    plan = await _checked(options.replace(port=options.port or 0), settings)
    async with serving(plan, log_event) as (url, model):
        reporting = asyncio.create_task(_log_giving_up(model))
        try:
            yield Server(url, model)
            await model.drain(settings.drain_timeout)
        finally:
            reporting.cancel()


@contextlib.asynccontextmanager
async def serving(plan: Plan, listener: Listener) -> AsyncIterator[tuple[str, Model]]:
    """The URL and the model, which is ready on entry and stopped on every way out."""
    with listening(plan.access) as sockets:
        url = _url(plan, sockets[0])
        model = Model(plan, listener)
        # The proxy outlasts the workers, so that cut requests get their errors.
        async with http_server(ProxyApp(model, plan.access), sockets, plan.access):
            try:
                await model.start()
                yield url, model
            finally:
                await model.stop()


async def _log_giving_up(model: Model) -> None:
    try:
        await model.watch()
    except ServerError as error:
        log_event(Notice(str(error), Level.ERROR))


async def _checked(options: Options, settings: Settings) -> Plan:
    def check() -> Plan:
        return make_plan(
            options, describe(obtain_server(settings.server, log_event)), settings, log_event
        )

    return await asyncio.to_thread(check)


def _url(plan: Plan, listener: socket.socket) -> str:
    scheme = "https" if plan.access.tls else "http"
    if listener.family == socket.AF_UNIX:
        return f"{scheme}://localhost{plan.access.prefix}"
    host = plan.access.hosts[0]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # an address that one can call
    authority = f"[{host}]" if ":" in host else host
    return f"{scheme}://{authority}:{listener.getsockname()[1]}{plan.access.prefix}"
