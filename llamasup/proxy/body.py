"""Reading a request's body, within bounds."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from llamasup.proxy.reply import Refusal

MAX_BODY_BYTES = 100 << 20  # llama-server's own limit
MAX_TOTAL_BYTES = 1 << 30
SILENCE_SECONDS = 60


class Bodies:
    """Bodies are read whole, so that a client's leaving is seen while its request waits."""

    def __init__(self) -> None:
        self._total = 0

    @contextlib.asynccontextmanager
    async def read(self, receive: Receive, declared: int) -> AsyncIterator[list[bytes]]:
        """The body's pieces, counted against the total until the block ends."""
        pieces: list[bytes] = []
        size = 0
        try:
            more = True
            while more and max(size, declared) <= MAX_BODY_BYTES:
                piece, more = await _next_piece(receive)
                pieces.append(piece)
                size += len(piece)
                self._total += len(piece)
                if self._total > MAX_TOTAL_BYTES:
                    raise Refusal(503, "Too many large requests are open. Try again soon.")
            if max(size, declared) > MAX_BODY_BYTES:
                raise Refusal(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
            yield pieces
        finally:
            self._total -= size


async def _next_piece(receive: Receive) -> tuple[bytes, bool]:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            message = await receive()
    except TimeoutError:
        raise Refusal(408, f"The request's body stalled for {SILENCE_SECONDS} s.") from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)
