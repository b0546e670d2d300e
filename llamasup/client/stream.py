"""Reading a streamed answer to its proper end, or raising."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Generic, Self, TypeVar, cast

import httpx

from llamasup.client.connection import error_from, status_in
from llamasup.conversation.event_stream import EventParser
from llamasup.errors import RequestError, StreamCutError

Chunk = TypeVar("Chunk")
Whole = TypeVar("Whole")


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
