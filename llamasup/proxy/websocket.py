"""Passing a WebSocket (/v1/realtime) to a worker, message by message."""

import contextlib

from starlette.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, unix_connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.frames import CloseCode

from llamasup.proxy.relay import forwarded
from llamasup.proxy.reply import Refusal, Reply
from llamasup.supervisor.worker import Worker
from llamasup.system.tasks import first_of

MAX_MESSAGE_BYTES = 16 << 20
CLOSE_SECONDS = 1


async def relay_websocket(
    scope: Scope, receive: Receive, send: Send, target: bytes, worker: Worker, refusal: Reply
) -> None:
    headers = [
        (name.decode(), value.decode("latin-1")) for name, value in forwarded(scope["headers"])
    ]
    try:
        upstream = await unix_connect(
            worker.link.path,
            f"ws://localhost{target.decode('latin-1')}",
            additional_headers=headers,
            subprotocols=scope["subprotocols"] or None,
            user_agent_header=None,
            compression=None,
            ping_interval=None,
            max_size=MAX_MESSAGE_BYTES,
            close_timeout=CLOSE_SECONDS,
        )
    except InvalidStatus as error:
        await refusal.whole(error.response.status_code, bytes(error.response.body))
        return
    except (OSError, InvalidHandshake):
        raise Refusal(502, await _why_closed(worker)) from None
    async with upstream:
        worker.link.transports.add(upstream.transport)
        try:
            await receive()  # the client's "connect"
            await send({"type": "websocket.accept", "subprotocol": upstream.subprotocol})
            await first_of(_to_worker(receive, upstream), _to_client(upstream, send, worker))
        finally:
            worker.link.transports.discard(upstream.transport)


async def _to_worker(receive: Receive, upstream: ClientConnection) -> None:
    while (message := await receive())["type"] == "websocket.receive":
        text = message.get("text")
        with contextlib.suppress(ConnectionClosed):  # the other direction reports it
            await upstream.send(message["bytes"] if text is None else text)


async def _to_client(upstream: ClientConnection, send: Send, worker: Worker) -> None:
    with contextlib.suppress(OSError):  # the client has left
        with contextlib.suppress(ConnectionClosed):
            async for data in upstream:
                await send(
                    {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
                )
        code, reason = upstream.close_code, upstream.close_reason
        if code == CloseCode.ABNORMAL_CLOSURE:  # this one and the next may not be sent
            code, reason = CloseCode.INTERNAL_ERROR, await _why_closed(worker)
        elif code == CloseCode.NO_STATUS_RCVD:
            code = CloseCode.NORMAL_CLOSURE
        await send({"type": "websocket.close", "code": code, "reason": reason})


async def _why_closed(worker: Worker) -> str:
    how = await worker.death()
    return f"llama-server died ({how})." if how else "llama-server closed the connection."
