"""Reading a request's body, within bounds."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from llamasup.proxy.reply import Refusal

MAX_BODY_BYTES = 100 << 20  # llama-server's own limit
MAX_TOTAL_BYTES = 1 << 30
SILENCE_SECONDS = 60
UPLOAD_SECONDS = 600


class Budget:
    """The bytes that all requests' bodies and streams' transcripts may hold together."""

    def __init__(self) -> None:
        self._held = 0

    def take(self, size: int) -> bool:
        if fits := self._held + size <= MAX_TOTAL_BYTES:
            self._held += size
        return fits

    def give_back(self, size: int) -> None:
        self._held -= size


@contextlib.asynccontextmanager
async def read_body(receive: Receive, declared: int, budget: Budget) -> AsyncIterator[bytes]:
    """Whole, so that it can be sent again, and a client's leaving is seen while it waits."""
    pieces: list[bytes] = []
    size = 0
    deadline = time.monotonic() + UPLOAD_SECONDS
    try:
        more = True
        while more and max(size, declared) <= MAX_BODY_BYTES:
            piece, more = await _next_piece(receive, deadline)
            if not budget.take(len(piece)):
                raise Refusal(503, "Too many large requests are open. Try again soon.")
            pieces.append(piece)
            size += len(piece)
        if max(size, declared) > MAX_BODY_BYTES:
            raise Refusal(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
        body = b"".join(pieces)
        pieces.clear()
        yield body
    finally:
        budget.give_back(size)


async def _next_piece(receive: Receive, deadline: float) -> tuple[bytes, bool]:
    try:
        async with asyncio.timeout(min(SILENCE_SECONDS, deadline - time.monotonic())):
            message = await receive()
    except TimeoutError:
        raise Refusal(408, "The request's body came too slowly. Send it again.") from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)
