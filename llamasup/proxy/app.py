"""The ASGI application: guard, then our own routes or the worker."""

import contextlib
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llamasup.checks.access import Access
from llamasup.proxy.body import Bodies
from llamasup.proxy.guard import HEALTH_PATHS, Guard
from llamasup.proxy.relay import Request, relay
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.websocket import relay_websocket
from llamasup.supervisor.model import Model, State, Unavailable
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
                async with self._model.lease() as worker:
                    await relay_websocket(scope, receive, send, target, worker, reply)
            elif method == "OPTIONS":
                await reply.whole(200, b"")
            elif path in HEALTH_PATHS:
                await self._health(reply)
            else:
                declared = int(headers.get(b"content-length", 0))
                async with self._bodies.read(receive, declared) as body:
                    request = Request(method, target, scope["headers"], body)
                    if _is_resumable(method, headers):
                        await self._answer(request, path, reply)
                    else:  # after the body, all that can arrive is the client's leaving
                        await first_of(self._answer(request, path, reply), receive())
        except Refusal as refusal:
            await reply.fail(refusal.status, str(refusal))
        except Unavailable as error:
            await reply.fail(503, str(error))
        except ClientDisconnect:
            pass

    async def _health(self, reply: Reply) -> None:
        if self._model.state is State.LOADING:
            raise Unavailable("Loading model")
        if self._model.state is State.CLOSED:
            raise Unavailable("The server is shutting down.")
        await reply.whole(200, b'{"status":"ok"}')

    async def _answer(self, request: Request, path: str, reply: Reply) -> None:
        async with contextlib.AsyncExitStack() as lease:
            worker = await lease.enter_async_context(self._model.lease())
            if path == _NEVER_ENDS:
                await lease.aclose()
            await relay(request, worker, reply)


def _is_resumable(method: str, headers: Mapping[bytes, bytes]) -> bool:
    """The worker goes on with these after the client has left, so we keep reading them."""
    return method == "POST" and bool(headers.get(b"x-conversation-id"))
