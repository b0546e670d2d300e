"""Handing an answer to the client in pieces after which a crash can still be made good.

Nothing is sent until there is a whole event, or a whole body of ordinary size. So a request that
has no answer yet can be asked again, and a stream is never left in the middle of an event.
"""

from collections.abc import Callable

from llamasup.channel import Channel, Cut
from llamasup.proxy import routes
from llamasup.proxy.body import Budget
from llamasup.proxy.bypass import BOUNDARY, Bypass
from llamasup.proxy.reply import Headers, Reply, is_event_stream

MAX_HELD_BYTES = 8 << 20  # a larger body or event is passed on in parts
MAX_TRANSCRIPT_BYTES = 16 << 20  # some 60,000 tokens of a chat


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


class Transcript:
    """The bytes that a stream's client has, as long as they stay within bounds."""

    def __init__(self, budget: Budget) -> None:
        self.data: bytearray | None = bytearray()
        self._budget = budget

    def add(self, events: bytes) -> None:
        if self.data is None:
            return
        if len(self.data) + len(events) <= MAX_TRANSCRIPT_BYTES and self._budget.take(len(events)):
            self.data += events
        else:
            self.close()

    def close(self) -> None:
        self._budget.give_back(len(self.data or b""))
        self.data = None


class Delivery:
    """The sink for a request whose client has nothing yet."""

    def __init__(
        self,
        reply: Reply,
        transcript: Transcript | None = None,
        must_end_well: bool = False,
        on_events: Callable[[bytes], None] | None = None,
    ) -> None:
        self._on_events = on_events
        self.status = 0
        self._reply = reply
        self._transcript = transcript
        self._must_end_well = must_end_well
        self._headers: Headers = []
        self._events: WholeEvents | None = None
        self._held: list[bytes] | None = None
        self._latest = b""

    def start(self, status: int, headers: Headers) -> None:
        self.status, self._headers = status, headers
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
        cut = last and self._must_end_well and self.status == 200 and not self._ends_well()
        if data or (last and not cut):
            if not self._reply.started:
                self._reply.start(self.status, self._headers)
            if self._transcript and self._events:
                self._transcript.add(data)
            await self._reply.write(data, last=last and not cut)
            if self._on_events and self._events:
                self._on_events(data)
        if cut:
            raise Cut

    def offer_a_bypass(self, channel: Channel) -> None:
        is_plain = self._must_end_well and self._events and not self._on_events
        client = self._reply.shortcuts
        if is_plain and client and client.takes_chunks and channel.has_read_up_to(BOUNDARY):
            Bypass(channel, client, self._note)

    def _note(self, events: bytes) -> None:
        self._latest = events
        if self._transcript:
            self._transcript.add(events)

    def _ends_well(self) -> bool:
        return is_ending(self._latest) if self._events else bool(self._latest)


def is_ending(events: bytes) -> bool:
    final = events.rstrip().rpartition(b"\n\n")[2]
    return routes.ENDING.search(final) is not None
