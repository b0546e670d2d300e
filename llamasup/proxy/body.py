"""Reading a request's body, within bounds."""

import asyncio
import time

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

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


async def read_body(receive: Receive, declared: int, budget: Budget, *, is_here: bool) -> bytes:
    """Whole, so that it can be sent again, and a client's leaving is seen while it waits.

    Its length is taken from the budget, and is the caller's to give back.
    """
    pieces: list[bytes] = []
    size, more = 0, True
    deadline = time.monotonic() + UPLOAD_SECONDS
    try:
        while more and max(size, declared) <= MAX_BODY_BYTES:
            message = await (receive() if is_here else _in_time(receive, deadline))
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, more = message.get("body", b""), message.get("more_body", False)
            if not budget.take(len(piece)):
                raise Refusal(503, "Too many large requests are open. Try again soon.")
            pieces.append(piece)
            size += len(piece)
        if max(size, declared) > MAX_BODY_BYTES:
            raise Refusal(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
    except BaseException:
        budget.give_back(size)
        raise
    return b"".join(pieces)


async def _in_time(receive: Receive, deadline: float) -> Message:
    try:
        async with asyncio.timeout(min(SILENCE_SECONDS, deadline - time.monotonic())):
            return await receive()
    except TimeoutError:
        raise Refusal(408, "The request's body came too slowly. Send it again.") from None
