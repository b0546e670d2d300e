"""Reading a request's body, within bounds."""

import asyncio
import time

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from llamasup.proxy.reply import Refusal
from llamasup.proxy.shortcuts import Shortcuts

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


async def read_body(
    receive: Receive, declared: int, budget: Budget, shortcuts: Shortcuts | None = None
) -> bytes:
    """Whole, so that it can be sent again, and a client's leaving is seen while it waits.

    Its length is taken from the budget, and is the caller's to give back.
    """
    _check_size(declared)
    if shortcuts and (body := shortcuts.take_whole_body()) is not None:
        _take(len(body), budget)
        return body
    pieces: list[bytes] = []
    size, more = 0, True
    deadline = time.monotonic() + UPLOAD_SECONDS
    try:
        while more:
            message = await _in_time(receive, deadline)
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, more = message.get("body", b""), message.get("more_body", False)
            _check_size(size + len(piece))
            _take(len(piece), budget)
            pieces.append(piece)
            size += len(piece)
    except BaseException:
        budget.give_back(size)
        raise
    return b"".join(pieces)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send less.")


def _take(size: int, budget: Budget) -> None:
    if not budget.take(size):
        raise Refusal(503, "Too many large requests are open. Try again soon.")


async def _in_time(receive: Receive, deadline: float) -> Message:
    try:
        async with asyncio.timeout(min(SILENCE_SECONDS, deadline - time.monotonic())):
            return await receive()
    except TimeoutError:
        raise Refusal(408, "The request's body came too slowly. Send it again.") from None
