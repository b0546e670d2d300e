"""Passing a WebSocket (/v1/realtime) to a worker, message by message."""

import contextlib
from collections.abc import Callable

from starlette.types import Receive, Send
from websockets.asyncio.client import ClientConnection, unix_connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.frames import CloseCode

from llamasup.proxy.http.response import HTTPError, ResponseWriter
from llamasup.proxy.request import Request
from llamasup.supervisor.state import Ticket
from llamasup.supervisor.worker.process import WorkerProcess
from llamasup.system.tasks import first_of

MAX_MESSAGE_BYTES = 16 << 20
CLOSE_SECONDS = 1


async def relay_websocket(
    request: Request, writer: ResponseWriter, ticket: Ticket, on_message: Callable[[], None]
) -> None:
    assert ticket.worker is not None
    process = ticket.worker.runner.process
    headers = [(name.decode(), one.decode("latin-1")) for name, one in request.forwarded_headers]
    try:
        upstream = await unix_connect(
            process.pool.path,
            f"ws://localhost{request.target(request.path).decode('latin-1')}",
            additional_headers=headers,
            subprotocols=request.scope["subprotocols"] or None,
            user_agent_header=None,
            compression=None,
            ping_interval=None,
            max_size=MAX_MESSAGE_BYTES,
            close_timeout=CLOSE_SECONDS,
        )
    except InvalidStatus as error:
        await writer.whole(error.response.status_code, bytes(error.response.body))
        return
    except (OSError, InvalidHandshake):
        raise HTTPError(502, await _why_closed(process, ticket)) from None

    async def to_the_client() -> None:
        with contextlib.suppress(OSError):  # The client has left.
            code, reason = await _pass_answers(upstream, writer.send, on_message)
            if code == CloseCode.ABNORMAL_CLOSURE:  # This code and the next may not be sent.
                code, reason = CloseCode.INTERNAL_ERROR, await _why_closed(process, ticket)
            elif code == CloseCode.NO_STATUS_RCVD:
                code = CloseCode.NORMAL_CLOSURE
            await writer.send({"type": "websocket.close", "code": code, "reason": reason})

    async with upstream:
        process.pool.transports.add(upstream.transport)
        ticket.on_revoked = upstream.transport.abort
        try:
            await request.receive()  # the client's "connect"
            await writer.send({"type": "websocket.accept", "subprotocol": upstream.subprotocol})
            on_message()
            await first_of(_pass_requests(request.receive, upstream, on_message), to_the_client())
        finally:
            process.pool.transports.discard(upstream.transport)


async def _pass_requests(
    receive: Receive, upstream: ClientConnection, on_message: Callable[[], None]
) -> None:
    while (message := await receive())["type"] == "websocket.receive":
        on_message()
        text = message.get("text")
        with contextlib.suppress(ConnectionClosed):  # The other direction reports it.
            await upstream.send(message["bytes"] if text is None else text)


async def _pass_answers(
    upstream: ClientConnection, send: Send, on_message: Callable[[], None]
) -> tuple[int | None, str | None]:
    """Return the code and the reason with which the worker's side was closed."""
    with contextlib.suppress(ConnectionClosed):
        async for data in upstream:
            on_message()
            await send(
                {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
            )
    return upstream.close_code, upstream.close_reason


async def _why_closed(process: WorkerProcess, ticket: Ticket) -> str:
    if ticket.error:
        return "It was idle while others waited for its worker."
    how = await process.death()
    return f"llama-server died ({how})." if how else "llama-server closed the connection."
