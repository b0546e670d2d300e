"""The ASGI application: guard, then our own routes or the worker."""

import asyncio
import contextlib
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llamasup.checks.access import Access
from llamasup.proxy.body import Budget, read_body
from llamasup.proxy.delivery import Delivery
from llamasup.proxy.exchange import Exchange
from llamasup.proxy.guard import HEALTH_PATHS, Guard
from llamasup.proxy.relay import Cut, NotSent, Request, relay
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.routes import STATUS_FEED
from llamasup.proxy.websocket import relay_websocket
from llamasup.supervisor.gate import SHUTTING_DOWN, Unavailable
from llamasup.supervisor.model import Model
from llamasup.supervisor.worker import Worker
from llamasup.tasks import first_of


class ProxyApp:
    def __init__(self, model: Model, access: Access) -> None:
        self._model = model
        self._prefix = access.prefix
        self._guard = Guard(access)
        self._budget = Budget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, headers = scope.get("method", "GET"), dict(scope["headers"])
        # Undecoded, so that the guard and the worker cannot read one path in two ways.
        full_path = scope["raw_path"].decode("latin-1")
        path = full_path.removeprefix(self._prefix) or "/"
        query = scope["query_string"]
        target = path.encode("latin-1") + (b"?" + query if query else b"")
        kind = "http" if scope["type"] == "http" else "websocket.http"
        reply = Reply(send, path, self._guard.cors_headers(method, headers), kind)
        try:
            if not f"{full_path}/".startswith(f"{self._prefix}/"):
                raise Refusal(404, f"Every route is under {self._prefix}/ (--api-prefix).")
            self._guard.admit(method, path, headers)
            if scope["type"] == "websocket":
                with self._model.gate.admit() as lease:
                    async with self._model.gate.worker_for(lease) as worker:
                        await relay_websocket(scope, receive, send, target, worker, reply)
            elif method == "OPTIONS":
                await reply.whole(200, b"")
            elif path in HEALTH_PATHS:
                await self._health(reply)
            else:
                request = Request(method, path.removeprefix("/v1"), target, scope["headers"])
                await self._forward(request, receive, reply)
        except Refusal as refusal:
            await reply.fail(refusal)
        except Unavailable as error:
            await reply.fail(Refusal(503, str(error)))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # The HTTP server is done waiting for this client. It would answer a bare 500.
            if not reply.started:
                await reply.fail(Refusal(503, SHUTTING_DOWN))

    async def _health(self, reply: Reply) -> None:
        if not self._model.gate.is_serving:
            raise Unavailable(self._model.gate.closed or "Loading model")
        await reply.whole(200, b'{"status":"ok"}')

    async def _forward(self, request: Request, receive: Receive, reply: Reply) -> None:
        self._guard_slot_files(request)
        declared = int(dict(request.headers).get(b"content-length", 0))
        async with contextlib.AsyncExitStack() as held:
            lease = held.enter_context(self._model.gate.admit())
            body = await held.enter_async_context(read_body(receive, declared, self._budget))
            if request.route == STATUS_FEED:
                worker = await held.enter_async_context(self._model.gate.worker_for(lease))
                await held.aclose()
                await first_of(_pass_feed(request, worker, reply), receive())
                return
            exchange = Exchange(request, body, self._model, lease, reply, self._budget)
            if exchange.is_resumable:
                await exchange.run()
            else:  # after the body, all that can arrive is the client's leaving
                await first_of(exchange.run(), receive())

    def _guard_slot_files(self, request: Request) -> None:
        """--keep-cache gives the worker a folder for slots, which is not for clients to fill."""
        plan = self._model.plan
        ours = plan.settings.keep_cache and not plan.options.slot_save_path
        if ours and request.method == "POST" and "slots" in unquote(request.route):
            raise Refusal(501, "This server does not support slot actions. Add --slot-save-path.")


async def _pass_feed(request: Request, worker: Worker, reply: Reply) -> None:
    try:
        await relay(request, [], worker, Delivery(reply))
    except (Cut, NotSent):
        raise Refusal(502, "The worker that this feed followed is gone. Connect again.") from None
