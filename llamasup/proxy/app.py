"""The ASGI application: guard, then our own routes or a model's worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote, unquote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llamasup.channel import Cut, NotSent
from llamasup.events import State
from llamasup.proxy import routes
from llamasup.proxy.admin import Admin
from llamasup.proxy.body import Budget, read_body
from llamasup.proxy.content import content_of
from llamasup.proxy.delivery import Delivery
from llamasup.proxy.exchange import Exchange
from llamasup.proxy.guard import Guard
from llamasup.proxy.metrics import Metrics
from llamasup.proxy.relay import Request, relay
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.routing import model_for, named
from llamasup.proxy.websocket import relay_websocket
from llamasup.spec.access import Access
from llamasup.supervisor.affinity import NO_HINT
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.gate import SHUTTING_DOWN, Lease, Unavailable
from llamasup.supervisor.model import Model
from llamasup.supervisor.worker import Worker
from llamasup.system.tasks import unless

STARTS_AT_ONCE = 8  # in one turn of the event loop, so that a burst holds up no stream or probe
CLIENT_LEFT = 499  # in the metrics, as nginx has it


class ProxyApp:
    def __init__(
        self,
        fleet: Fleet,
        admin: Admin,
        metrics: Metrics,
        budget: Budget,
        adjust: Callable[[Access], Access] = lambda access: access,
    ) -> None:
        """`adjust` suits the fleet's rules of access to the way by which this app is reached."""
        self._fleet = fleet
        self._admin = admin
        self._metrics = metrics
        self._budget = budget
        self._adjust = adjust
        self._starts = asyncio.Semaphore(STARTS_AT_ONCE)
        self._guarded = fleet.spec.access
        self._guard = Guard(adjust(self._guarded))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return  # which tells the server that we have none
        if self._guarded is not self._fleet.spec.access:  # a reload may change the keys
            self._guarded = self._fleet.spec.access
            self._guard = Guard(self._adjust(self._guarded))
        method, headers = scope.get("method", "GET"), dict(scope["headers"])
        full_path, prefix = raw_path(scope), self._guard.access.prefix
        path = full_path.removeprefix(prefix) or "/"
        request = Request(method, path, scope["query_string"], scope["headers"])
        reply = Reply(scope, send, path, self._guard.cors_headers(method, headers))
        try:
            if prefix and not f"{full_path}/".startswith(f"{prefix}/"):
                raise Refusal(404, f"Every route is under {prefix}/ (--api-prefix).")
            self._guard.admit(method, path, headers)
            if scope["type"] == "websocket":
                model = named(self._fleet, request.parameter("model"))
                with self._fleet.admit():
                    async with _worker_of(model) as worker:
                        await relay_websocket(scope, receive, send, request.target, worker, reply)
            elif method == "OPTIONS":
                await reply.whole(200, b"", kind="text/html")  # as llama-server's
            elif handler := self._admin.handler(request):
                await handler(request, reply)
            elif request.route == routes.STATUS_FEED:
                await self._pass_feed(request, receive, reply)
            else:
                await self._forward(request, headers, receive, reply)
        except Refusal as refusal:
            await reply.fail(refusal)
        except Unavailable as error:
            await reply.fail(Refusal(503, str(error)))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # Unless the client left, the HTTP server is done waiting. It would answer a bare 500.
            if not reply.started:
                await reply.fail(Refusal(503, SHUTTING_DOWN))
            raise

    async def _forward(
        self, request: Request, headers: dict[bytes, bytes], receive: Receive, reply: Reply
    ) -> None:
        declared = int(headers.get(b"content-length", 0))
        name, status, body, arrived, exchange = "", 0, b"", 0.0, None
        try:
            with self._fleet.admit():
                if self._fleet.admitted.count > STARTS_AT_ONCE:
                    await self._starts.acquire()
                    asyncio.get_running_loop().call_soon(self._starts.release)
                body = await read_body(receive, declared, self._budget, reply.shortcuts)
                arrived = time.monotonic()
                content = await content_of(body, headers.get(b"content-type", b""))
                model = model_for(request, content, self._fleet)
                name = model.spec.name
                if request.is_a_look and _a_request_would_load(model):
                    return await reply.json([])
                _guard_slot_files(request, model)
                exchange = Exchange(request, content, model, reply, self._budget)
                if exchange.is_resumable:
                    await exchange.run()
                elif reply.shortcuts:
                    reply.shortcuts.cancel_at_departure()
                    await exchange.run()
                else:  # after the body, all that can arrive is the client's leaving
                    await unless(_departure(receive), exchange.run())
        except (Refusal, Unavailable) as error:
            status = error.status if isinstance(error, Refusal) else 503
            raise
        finally:
            self._budget.give_back(len(body))
            self._metrics.count(
                name,
                routes.label(request.route),
                status or reply.status or CLIENT_LEFT,
                exchange.sent_at - arrived if exchange and exchange.sent_at else None,
                reply.started_at - arrived if reply.started else None,
            )

    async def _pass_feed(self, request: Request, receive: Receive, reply: Reply) -> None:
        """It never ends, so it holds no lease."""
        with self._fleet.admit():
            async with _worker_of(named(self._fleet, request.parameter("model"))) as worker:
                pass
        try:
            await unless(_departure(receive), relay(request, [], worker, Delivery(reply)))
        except (Cut, NotSent):
            gone = "The worker that this feed followed is gone. Connect again."
            raise Refusal(502, gone) from None


def raw_path(scope: Scope) -> str:
    """Below a mount. Undecoded, so that the guard and the worker cannot read it in two ways."""
    raw = scope.get("raw_path")
    path: str = raw.decode("latin-1") if raw else quote(scope["path"])
    root = scope.get("root_path")
    if root and unquote(path).startswith(root):
        return "/" + "".join(path.split("/", root.count("/") + 1)[root.count("/") + 1 :])
    return path


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@contextlib.asynccontextmanager
async def _worker_of(model: Model) -> AsyncIterator[Worker]:
    replica, lease = await model.enter(NO_HINT), Lease()
    try:
        yield await replica.gate.borrow(lease)
    finally:
        replica.gate.release(lease)
        model.leave(replica)


def _a_request_would_load(model: Model) -> bool:
    is_leaving = model.state in (State.DRAINING, State.UNLOADING) and not model.spec.policy.pinned
    return is_leaving or model.state is State.UNLOADED


def _guard_slot_files(request: Request, model: Model) -> None:
    """--keep-cache gives the worker a folder for slots, which is not for clients to fill."""
    spec = model.spec.replicas[0]
    ours = spec.settings.keep_cache and not spec.options.slot_save_path
    if ours and request.method == "POST" and "slots" in unquote(request.route):
        raise Refusal(501, "This server does not support slot actions. Add --slot-save-path.")
