"""The ASGI application. It checks access, and then answers a request itself or forwards it."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llamasup.proxy import listing, paths
from llamasup.proxy.access import Guard
from llamasup.proxy.backend import Backend, Handler
from llamasup.proxy.dialects.base import Role
from llamasup.proxy.forward import ProxiedRequest
from llamasup.proxy.request import Request
from llamasup.proxy.response import HTTPError, ResponseWriter
from llamasup.proxy.traffic import Traffic
from llamasup.proxy.unsupported import refuse_unsupported
from llamasup.spec.access import Access
from llamasup.supervisor.queue import SHUTTING_DOWN, Unavailable
from llamasup.system.tasks import unless

CLIENT_LEFT = 499  # in the metrics, as nginx has it


class ProxyApp:
    def __init__(
        self,
        backend: Backend,
        traffic: Traffic,
        adjust: Callable[[Access], Access] = lambda access: access,
    ) -> None:
        """`adjust` suits the backend's rules of access to the way by which this app is reached."""
        self._backend = backend
        self._traffic = traffic
        self._adjust = adjust
        self._guarded = backend.access
        self._guard = Guard(adjust(self._guarded))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return  # This tells the server that we have none.
        if self._guarded is not self._backend.access:  # A reload may change the keys.
            self._guarded = self._backend.access
            self._guard = Guard(self._adjust(self._guarded))
        prefix = self._guard.access.prefix
        request = Request(scope, receive, prefix)
        cors = self._guard.cors_headers(request.method, request.headers)
        writer = ResponseWriter(scope, send, request.dialect, cors)
        try:
            if not request.has_prefix:
                raise HTTPError(404, f"Every route is under {prefix}/ (--api-prefix).")
            self._guard.admit(request.method, request.path, request.headers)
            await self._handler(request)(request, writer)
        except HTTPError as error:
            await writer.fail(error)
        except Unavailable as error:
            await writer.fail(HTTPError(503, str(error)))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # The HTTP server is done waiting, and would answer a bare 500.
            if not writer.has_answer:
                await writer.fail(HTTPError(503, SHUTTING_DOWN))
            raise

    def _handler(self, request: Request) -> Handler:
        path, reads = request.path, request.method in ("GET", "HEAD")
        if request.method == "OPTIONS":
            return _preflight
        if path in paths.HEALTH:
            return self._health
        if reads and path in paths.MODEL_LISTS:
            return self._models
        if reads and path.startswith(paths.MODEL_PREFIXES) and request.route.role is not Role.FEED:
            return self._model
        return self._backend.handler(request) or self._forward

    async def _health(self, _: Request, writer: ResponseWriter) -> None:
        if self._traffic.is_closed:
            raise HTTPError(503, SHUTTING_DOWN)
        if not self._backend.is_healthy:
            raise HTTPError(503, "Loading model")
        await writer.whole(200, b'{"status":"ok"}')

    async def _models(self, _: Request, writer: ResponseWriter) -> None:
        details = await self._backend.listing()
        await writer.json(listing.model_list(self._backend.catalog.models, details))

    async def _model(self, request: Request, writer: ResponseWriter) -> None:
        details = await self._backend.listing()
        model = self._backend.catalog.named(unquote(request.path.partition("/models/")[2]))
        await writer.json(listing.model_entry(model, details))

    async def _forward(self, request: Request, writer: ResponseWriter) -> None:
        traffic = self._traffic
        name, status, arrived, proxied = "", 0, 0.0, None
        try:
            with traffic.admit(request):
                await request.read_body(traffic.budget)
                arrived = time.monotonic()
                model = self._backend.catalog.route(request)
                name = model.name
                refuse_unsupported(request)
                upstream, emit = await self._backend.connect(request, model), self._backend.emit
                proxied = ProxiedRequest(request, writer, model, upstream, emit, traffic.budget)
                if request.is_resumable:
                    await proxied.run()
                else:
                    await unless(request.departure(), proxied.run())
        except (HTTPError, Unavailable) as error:
            status = error.status if isinstance(error, HTTPError) else 503
            raise
        finally:
            traffic.budget.give_back(len(request.body))
            leased_at = proxied.upstream.leased_at if proxied else None
            traffic.metrics.count(
                name,
                request.route,
                status or (writer.status if writer.has_answer else CLIENT_LEFT),
                leased_at - arrived if leased_at else None,
                writer.answered_at - arrived if writer.has_answer else None,
            )


async def _preflight(_: Request, writer: ResponseWriter) -> None:
    await writer.whole(200, b"", kind="text/html")  # as llama-server does
