"""The deployment that clients reach: it guards, reads the model's name, and passes requests on."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect
from starlette.requests import Request as WebRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llamasup.proxy import routes
from llamasup.proxy.app import raw_path
from llamasup.proxy.body import Budget, read_body
from llamasup.proxy.content import content_of
from llamasup.proxy.guard import Guard
from llamasup.proxy.listing import entry_for, listed
from llamasup.proxy.relay import Request, forwarded
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.routing import no_such_model
from llamasup.spec.access import Access

ATTEMPTS = 3  # Ray may send a retry to a dead node before it knows of the death


class Ingress:
    def __init__(
        self,
        access: Access,
        aliases: Mapping[str, Sequence[str]],
        models: Mapping[str, DeploymentHandle[Any]],
    ) -> None:
        self._guard = Guard(access)
        self._budget = Budget()
        self._aliases = aliases
        self._names = {alias: name for name in aliases for alias in (name, *aliases[name])}
        self._models = {name: handle.options(stream=True) for name, handle in models.items()}

    async def __call__(self, _: WebRequest) -> Response:
        return _Deferred(self)

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request = Request(scope["method"], raw_path(scope), scope["query_string"], scope["headers"])
        reply = Reply(scope, send, request.path, self._guard.cors_headers(request.method, headers))
        try:
            self._guard.admit(request.method, request.path, headers)
            if not await self._answer_ourselves(request, reply):
                declared = int(headers.get(b"content-length", 0))
                body = await read_body(receive, declared, self._budget)
                try:
                    content = await content_of(body, headers.get(b"content-type", b""))
                    name = self._named(request.parameter("model") or content.get("model"))
                    await self._pass_on(name, request, body, reply)
                finally:
                    self._budget.give_back(len(body))
        except Refusal as refusal:
            await reply.fail(refusal)
        except ClientDisconnect:
            pass

    async def _answer_ourselves(self, request: Request, reply: Reply) -> bool:
        if request.method == "OPTIONS":
            await reply.whole(200, b"", kind="text/html")
        elif request.path in routes.HEALTH_PATHS:
            await reply.json({"status": "ok"})
        elif request.route == "/models":
            await reply.json(listed([entry_for(*model) for model in self._aliases.items()]))
        elif request.route.startswith("/models/"):
            name = self._named(unquote(request.route.removeprefix("/models/")))
            await reply.json(entry_for(name, self._aliases[name]))
        elif request.path in routes.PAGE_PATHS or request.path.startswith(routes.OWN_PREFIX):
            raise Refusal(404, "Under Ray, use `serve status` and Ray's dashboard instead.")
        return reply.started

    def _named(self, name: object) -> str:
        if not name and len(self._aliases) == 1:
            return next(iter(self._aliases))
        if str(name) not in self._names:
            raise no_such_model(name, self._aliases)
        return self._names[str(name)]

    async def _pass_on(self, name: str, request: Request, body: bytes, reply: Reply) -> None:
        scope = {
            "type": "http",
            "method": request.method,
            "raw_path": request.path.encode("latin-1"),
            "query_string": request.query,
            "headers": forwarded(request.headers),  # so no key goes further
        }
        may_repeat = routes.is_repeatable(request.method, request.route)
        for attempt in range(1, ATTEMPTS + 1):
            try:
                await self._relay(self._models[name], scope, body, reply)
                return
            except (RayError, RayServeException) as error:
                if reply.started or not may_repeat or attempt == ATTEMPTS:
                    cause = type(error).__name__
                    text = (
                        f"The replica of {name} was lost ({cause}). Ask again; see `serve status`."
                    )
                    raise Refusal(502, text) from error

    async def _relay(self, model: Any, scope: Scope, body: bytes, reply: Reply) -> None:
        batches = model.answer.remote(scope, body)
        with contextlib.ExitStack() as unless_done:
            unless_done.callback(batches.cancel)
            async for batch in batches:
                if batch and batch[0]["type"] == "http.response.start":
                    reply.start(batch[0]["status"], batch.pop(0)["headers"])
                if batch:
                    data = b"".join(message["body"] for message in batch)
                    await reply.write(data, last=not batch[-1]["more_body"])
            unless_done.pop_all()


class _Deferred(Response):
    """Ray runs a response as an ASGI application, and that is how we get to stream."""

    def __init__(self, ingress: Ingress) -> None:
        super().__init__()
        self._ingress = ingress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._ingress.respond(scope, receive, send)
