"""Closing our own port to others, once a host application decides who may reach the models."""

import asyncio
import hmac

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_MOUNTED = "This server is mounted in an application. Send the request to that application."


class Gate:
    """An ASGI application. Once it is closed, only requests with our own key pass."""

    def __init__(self, app: ASGIApp, own_key: str) -> None:
        self._app = app
        self._authorization = f"Bearer {own_key}".encode()
        self._is_closed = False
        self._of_others: set[asyncio.Task[object]] = set()

    def close(self) -> None:
        """End the open requests of others too, such as those that came during the load."""
        self._is_closed = True
        while self._of_others:
            self._of_others.pop().cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offer = dict(scope["headers"]).get(b"authorization", b"")
        if hmac.compare_digest(offer, self._authorization):
            await self._app(scope, receive, send)
        elif self._is_closed:
            error = {"code": 403, "message": _MOUNTED, "type": "permission_error"}
            await JSONResponse({"error": error}, 403)(scope, receive, send)
        else:
            task = asyncio.current_task()
            assert task is not None
            self._of_others.add(task)
            try:
                await self._app(scope, receive, send)
            finally:
                self._of_others.discard(task)
