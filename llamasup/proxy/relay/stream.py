"""Handing an answer to the client in pieces after which a crash can still be made good.

Nothing is sent until there is a whole event, or a whole body of ordinary size. So a request that
has no answer yet can be asked again, and a stream is never left in the middle of an event.
"""

from llamasup.proxy.dialects.base import Dialect
from llamasup.proxy.http.response import Headers, ResponseWriter, WorkerRefusal, is_event_stream
from llamasup.proxy.relay.transcript import Transcript, without_tokens
from llamasup.proxy.request import HOP_BY_HOP
from llamasup.supervisor.worker.connection import Cut

MAX_HELD_BYTES = 8 << 20  # a larger body or event is passed on in parts


class WholeEvents:
    """Cuts a stream of bytes at the ends of events, without looking inside them."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def take(self, data: bytes, *, last: bool) -> bytes:
        if not self._rest and data.endswith(b"\n\n"):
            return data
        searched = max(len(self._rest) - 1, 0)
        self._rest += data
        end = self._rest.rfind(b"\n\n", searched)
        size = 0 if end < 0 else end + 2
        if last or len(self._rest) - size > MAX_HELD_BYTES:
            size = len(self._rest)
        events = bytes(self._rest[:size])
        del self._rest[:size]
        return events


class Passthrough:
    """The sink for an attempt whose client has nothing yet, but for pings."""

    def __init__(
        self,
        writer: ResponseWriter,
        dialect: Dialect,
        transcript: Transcript | None = None,
        must_end_well: bool = False,
    ) -> None:
        self._writer = writer
        self._dialect = dialect
        self._transcript = transcript
        self._must_end_well = must_end_well
        self._status = 0
        self._headers: Headers = []
        self._events: WholeEvents | None = None
        self._held: list[bytes] | None = None
        self._latest = b""
        self._has_started = False  # The response's head is this attempt's, and not a ping's.

    def start(self, status: int, headers: Headers) -> None:
        self._status = status
        self._headers = [
            (name, value)
            for name, value in headers
            if name not in HOP_BY_HOP and not name.startswith(b"access-control-")
        ]
        if is_event_stream(headers):
            self._events = WholeEvents()
        elif int(dict(headers).get(b"content-length", MAX_HELD_BYTES + 1)) <= MAX_HELD_BYTES:
            self._held = []

    async def write(self, data: bytes, *, last: bool) -> None:
        if self._events:
            data = self._events.take(data, last=last)
        elif self._held is not None:
            self._held.append(data)
            data = b"".join(self._held) if last else b""
        self._latest = data or self._latest
        # A server that is told to stop can end an answer as if it were whole.
        cut = last and self._must_end_well and self._status == 200 and not self._ends_well()
        if data or (last and not cut):
            if not self._writer.started:
                self._has_started = True
                await self._writer.start(self._status, self._headers)
            elif not (self._events or self._has_started):
                raise WorkerRefusal(self._status, data)
            if self._transcript and self._events:
                self._transcript.add(data)
                data = without_tokens(data)
            await self._writer.write(data, last=last and not cut)
        if cut:
            raise Cut

    def _ends_well(self) -> bool:
        return self._dialect.ends(self._latest) if self._events else bool(self._latest)
