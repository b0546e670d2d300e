"""The way of nearly every token: from the worker's socket to the client's, as it came.

At a model's pace each token finds the CPU's caches cold, and every call costs microseconds. So
this stands in for the channel, which gets its connection back at the first thing out of the
ordinary: half an event, the stream's end, a client that lags or a worker that died.
"""

import asyncio
import time
from collections.abc import Callable

from llamasup.channel import Channel
from llamasup.proxy.shortcuts import Shortcuts

# An event's end and then its chunk's. No generated event holds a CR: its JSON would escape it.
BOUNDARY = b"\n\n\r\n"
READS_PER_REPORT = 32
GATHER_SECONDS = 0.001  # tokens that come about this fast are taken several at a time


class Bypass(asyncio.Protocol):
    """Make it when all that the channel has received is passed on, and ends at a `BOUNDARY`."""

    def __init__(
        self, channel: Channel, client: Shortcuts, on_passed: Callable[[bytes], None]
    ) -> None:
        """`on_passed` has got all the events that went by before the channel reads any more."""
        self._channel = channel
        self._client = client
        self._on_passed = on_passed
        self._unreported: list[bytes] = []
        self._last_report = time.monotonic()
        self._gathers = False
        channel.transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        if not (self._client.is_clear and data.endswith(BOUNDARY)):
            self._report()
            self._channel.transport.set_protocol(self._channel)
            self._channel.data_received(data)
            return
        self._client.write(data)
        self._unreported.append(data)
        if len(self._unreported) == READS_PER_REPORT:
            self._report()
            self._judge_the_pace()
        if self._gathers:
            self._channel.rest(GATHER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._report()
        self._channel.connection_lost(exc)

    def _report(self) -> None:
        if self._unreported:
            sizes_and_events = b"".join(self._unreported).split(b"\r\n")
            self._unreported.clear()
            self._on_passed(b"".join(sizes_and_events[1::2]))

    def _judge_the_pace(self) -> None:
        now = time.monotonic()
        self._gathers = now - self._last_report < 2 * GATHER_SECONDS * READS_PER_REPORT
        self._last_report = now
