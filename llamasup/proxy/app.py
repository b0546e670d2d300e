"""The ASGI application: guard, then our own routes or the worker."""

import asyncio
import contextlib
import json

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llamasup.checks.access import Access
from llamasup.proxy.body import Bodies
from llamasup.proxy.guard import HEALTH_PATHS, Guard
from llamasup.proxy.relay import Request, relay
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.websocket import relay_websocket
from llamasup.supervisor.model import SHUTTING_DOWN, Model, State, Unavailable
from llamasup.tasks import first_of

_NEVER_ENDS = "/models/sse"  # so it is no work that a drain could wait for


class ProxyApp:
    def __init__(self, model: Model, access: Access) -> None:
        self._model = model
        self._prefix = access.prefix
        self._guard = Guard(access)
        self._bodies = Bodies()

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
                with self._model.lease():
                    worker = await self._model.ready_worker()
                    await relay_websocket(scope, receive, send, target, worker, reply)
            elif method == "OPTIONS":
                await reply.whole(200, b"")
            elif path in HEALTH_PATHS:
                await self._health(reply)
            else:
                with contextlib.nullcontext() if path == _NEVER_ENDS else self._model.lease():
                    await self._forward(Request(method, target, scope["headers"]), receive, reply)
        except Refusal as refusal:
            await reply.fail(refusal.status, str(refusal))
        except Unavailable as error:
            await reply.fail(503, str(error))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # The HTTP server is done waiting for this client. It would answer a bare 500.
            if not reply.started:
                await reply.fail(503, SHUTTING_DOWN)

    async def _health(self, reply: Reply) -> None:
        if self._model.state is not State.READY:
            raise Unavailable(
                "Loading model" if self._model.state is State.LOADING else SHUTTING_DOWN
            )
        await reply.whole(200, b'{"status":"ok"}')

    async def _forward(self, request: Request, receive: Receive, reply: Reply) -> None:
        async def answer() -> None:
            await relay(request, body, await self._model.ready_worker(), reply)

        headers = dict(request.headers)
        async with self._bodies.read(receive, int(headers.get(b"content-length", 0))) as body:
            if headers.get(b"x-conversation-id") and _asks_for_a_stream(body):
                await answer()  # the worker goes on without the client, so we keep reading
            else:  # after the body, all that can arrive is the client's leaving
                await first_of(answer(), receive())


def _asks_for_a_stream(body: list[bytes]) -> bool:
    try:
        return json.loads(b"".join(body))["stream"] is True
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
