"""Streams with an X-Conversation-Id, which go on without their client and can be read again.

Such an answer is written into a buffer, pings and errors included. Every client only follows that
buffer, so the offsets that it counts hold across connections, and across a worker's crash.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from starlette.types import Message

from llamasup.conversation.decoding import Json, read
from llamasup.plan.keys import Key
from llamasup.proxy.http.response import Headers, HTTPError, ResponseWriter
from llamasup.proxy.request import Request
from llamasup.system.tasks import cancel_on

KEPT_SECONDS = 300  # after its end
MAX_STREAM_BYTES = 16 << 20  # Of a longer stream, the oldest half is dropped.
MAX_KEPT_BYTES = 64 << 20  # of one key's streams that have ended
MAX_KEPT_STREAMS = 256  # likewise
WRITTEN_AT_ONCE = 64 << 10
_VARIANT = "::"  # The chat page names a stream "ID::MODEL", and looks it up by "ID".


class DetachedStream:
    def __init__(self, stream_id: str, owner: object) -> None:
        self.id = stream_id
        self.owner = owner
        self.data = bytearray()
        self.status = 0
        self.ended_at: float | None = None  # on the monotonic clock
        self.is_withdrawn = asyncio.Event()
        self._headers: Headers = []
        self._dropped = 0
        self._is_whole = False
        self._started_at, self._completed_at = int(time.time()), 0
        self._changed = asyncio.Event()

    @property
    def size(self) -> int:
        return self._dropped + len(self.data)

    async def send(self, message: Message) -> None:
        """Take the place of a client's ASGI `send`."""
        if "status" in message:
            self.status, self._headers = message["status"], message["headers"]
            return
        if len(self.data) > MAX_STREAM_BYTES:
            del self.data[: MAX_STREAM_BYTES // 2]
            self._dropped += MAX_STREAM_BYTES // 2
        self.data += message["body"]
        self._is_whole = not message["more_body"]
        self._wake()

    def end(self) -> None:
        self.ended_at, self._completed_at = time.monotonic(), int(time.time())
        self._wake()

    async def follow(self, writer: ResponseWriter, offset: int = 0) -> None:
        while not (self.status or self.ended_at):
            await self._changed.wait()
        if not self.status:
            raise HTTPError(502, "The stream ended before it had an answer. Ask again.")
        while not writer.is_finished:
            if offset < self._dropped:
                raise HTTPError(400, "That part of the stream is no longer kept. Ask again.")
            if not writer.started:
                await writer.start(self.status, self._headers)
            start = offset - self._dropped
            piece = bytes(self.data[start : start + WRITTEN_AT_ONCE])
            is_last = self._is_whole and start + len(piece) >= len(self.data)
            if piece or is_last:
                offset += len(piece)
                await writer.write(piece, last=is_last)
            elif self.ended_at:
                raise HTTPError(502, "The stream was cut before its end. Ask again.")
            else:
                await self._changed.wait()

    def describe(self) -> Json:
        return {
            "conversation_id": self.id,
            "is_done": self._is_whole or self.ended_at is not None,
            "total_bytes": self.size,
            "started_at": self._started_at,
            "completed_at": self._completed_at,
        }

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


class DetachedStreams:
    """Each belongs to the key that started it."""

    def __init__(self) -> None:
        self._streams: dict[str, DetachedStream] = {}

    @contextlib.contextmanager
    def start(self, stream_id: str, key: Key) -> Iterator[DetachedStream]:
        """An earlier stream of that id is ended."""
        self._families({stream_id.partition(_VARIANT)[0]}, key)
        self._withdraw(stream_id)
        self._streams[stream_id] = stream = DetachedStream(stream_id, _owner(key))
        try:
            yield stream
        finally:
            stream.end()
            if stream.status != 200:
                self._forget(stream)
            self._keep_within_bounds(stream.owner)

    def look_up(self, request: Request) -> list[Json]:
        ids = read(request.fields.get("conversation_ids") or [], list[str], "conversation_ids")
        return [one.describe() for one in self._families(set(ids), request.key)]

    async def read_or_end(self, request: Request, writer: ResponseWriter) -> None:
        offset, key = request.parameter("from") or "0", request.key
        if not (stream_id := request.parameter("conv_id")):
            raise HTTPError(400, "No stream is named. Add ?conv_id= with its X-Conversation-Id.")
        if request.method == "DELETE":
            if not key.admin:  # An admin may stop an answer that nobody reads.
                self._families({stream_id}, key)
            self._withdraw(stream_id)
            await writer.start(204, [])
            await writer.write(b"", last=True)
            return
        self._families({stream_id}, key)
        if not (stream := self._streams.get(stream_id)):
            raise HTTPError(404, f"There is no such stream. One is kept for {KEPT_SECONDS} s.")
        if (
            not (offset.isascii() and offset.isdigit() and len(offset) < 19)
            or int(offset) > stream.size
        ):
            raise HTTPError(400, '"from" must be the number of bytes that you have read.')
        await cancel_on(request.wait_for_disconnect(), stream.follow(writer, int(offset)))

    def _families(self, ids: set[str], key: Key) -> list[DetachedStream]:
        """Return the streams of these ids and their variants, or refuse if one is another key's."""
        long_ago = time.monotonic() - KEPT_SECONDS
        for stream in [one for one in self._streams.values() if one.ended_at]:
            if (stream.ended_at or 0) <= long_ago:
                self._forget(stream)
        found = [
            one
            for name, one in self._streams.items()
            if name in ids or name.partition(_VARIANT)[0] in ids
        ]
        if any(one.owner != _owner(key) for one in found):
            raise HTTPError(403, "That is the id of another key's stream. Choose another.")
        return found

    def _withdraw(self, stream_id: str) -> None:
        if stream := self._streams.pop(stream_id, None):
            stream.is_withdrawn.set()

    def _forget(self, stream: DetachedStream) -> None:
        if self._streams.get(stream.id) is stream:
            del self._streams[stream.id]

    def _keep_within_bounds(self, owner: object) -> None:
        ended = [one for one in self._streams.values() if one.owner == owner and one.ended_at]
        size = 0
        for count, stream in enumerate(sorted(ended, key=lambda one: -(one.ended_at or 0))):
            size += len(stream.data)
            if count >= MAX_KEPT_STREAMS or size > MAX_KEPT_BYTES:
                self._forget(stream)


def _owner(key: Key) -> object:
    """A named key keeps its streams when a reload changes its secret."""
    return key.name or key.digest
