"""Reading a streamed answer to its proper end, or raising."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Generic, Self, TypeVar, cast

import httpx
from pydantic_core import from_json

from llamasup.client.connection import error_from, status_in
from llamasup.errors import RequestError, StreamCutError

MAX_LINE_BYTES = 64 << 20

Chunk = TypeVar("Chunk")
Whole = TypeVar("Whole")


class EventParser:
    """Bytes in, however they are split, and events out. llama-server writes each on one line."""

    def __init__(self) -> None:
        self.has_ended = False
        self.error: object = None  # the event that ended it, if that was an error
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[dict[str, Any]]:
        lines = data.split(b"\n")
        if self._rest and len(lines) > 1:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += lines.pop()
        if len(self._rest) > MAX_LINE_BYTES:
            raise ValueError(f"an event is over {MAX_LINE_BYTES >> 20} MiB")
        events = []
        for line in lines:
            if not line.startswith((b"data:", b"error:")) or self.has_ended:
                continue
            field, _, payload = line.partition(b":")
            if payload.rstrip() in (b" [DONE]", b"[DONE]"):
                self.has_ended = True
            elif not isinstance(event := from_json(payload), dict):
                continue  # a null marks the start of a further prompt
            elif field == b"error" or "error" in event:
                self.has_ended, self.error = True, event if "error" in event else {"error": event}
            else:
                self.has_ended = event.get("stop") is True
                events.append(event)
        return events


class Stream(Generic[Chunk, Whole]):
    """Iterate over it for the chunks."""

    def __init__(
        self,
        response: httpx.Response,
        chunk: Callable[[dict[str, Any]], Chunk],
        join: Callable[[Sequence[Chunk]], Whole],
    ) -> None:
        self._join = join
        self._make = chunk
        self._received: list[bytes] = []  # a fraction of what the chunks would take
        self._is_whole = False
        self._chunks = self._read(response)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            return await anext(self._chunks)
        except StopAsyncIteration:
            if self._is_whole:
                raise
        raise StreamCutError("The stream was left, cancelled or cut before its end. Ask again.")

    async def reply(self) -> Whole:
        """Read what is left, and join all the chunks into what the plain call returns."""
        async for _ in self:
            pass
        return self._join([*map(self._make, EventParser().feed(b"".join(self._received)))])

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def _read(self, response: httpx.Response) -> AsyncGenerator[Chunk]:
        parser, has_begun = EventParser(), False
        try:
            async for data in cast(httpx.AsyncByteStream, response.stream):
                self._received.append(data)
                for event in parser.feed(data):
                    has_begun = True
                    yield self._make(event)
        except (httpx.TransportError, ValueError) as error:
            if not parser.has_ended:
                cause = str(error) or type(error).__name__
                if isinstance(error, httpx.ReadTimeout):
                    cause = f"nothing came for {response.request.extensions['timeout']['read']:g} s"
                raise StreamCutError(f"The stream broke off ({cause}). Ask again.") from error
        if parser.error:
            # If only pings came before it, it would have been an HTTP error but for those.
            is_late = not has_begun and self._received[0].startswith(b":")
            status = status_in(parser.error) if is_late else None
            raise error_from(parser.error, status, RequestError if status else StreamCutError)
        if not parser.has_ended:
            raise StreamCutError("The stream ended before the answer did. Ask again.")
        self._is_whole = True
