"""Completing a cut stream from a second run of its request: exactly, or not at all.

A worker that was handed the first run's tokens resumes from them, and sends their events again.
Any other generates anew, with the same seed. Either way, each event must equal the one that the
client already has; only what follows is sent, under the ids that the client knows.
"""

import asyncio
import json
from collections import defaultdict, deque
from collections.abc import Iterator

from llamasup.proxy.dialects.base import Dialect, Json
from llamasup.proxy.http.response import Headers, HTTPError, ResponseWriter, is_event_stream
from llamasup.proxy.relay.stream import WholeEvents
from llamasup.proxy.relay.transcript import Transcript, only_tokens, without_tokens
from llamasup.supervisor.worker.connection import Cut

EVENTS_AT_ONCE = 500  # A long transcript is read in parts, so that other streams go on.
_DONE = b"[DONE]"


class Replay:
    """The sink for an attempt whose client has the beginning of its stream already."""

    def __init__(self, writer: ResponseWriter, dialect: Dialect, transcript: Transcript) -> None:
        self._writer = writer
        self._dialect = dialect
        self._format = dialect.chunks
        self._transcript = transcript
        self._events = WholeEvents()
        self._latest = b""
        self._expected: dict[object, deque[int]] = defaultdict(deque)  # digests, by their lane
        # In each lane, the second run's ids appear in the same order as the first one's did.
        self._old_ids: dict[object, list[str]] = defaultdict(list)
        self._new_ids: dict[object, list[str]] = defaultdict(list)
        self._renamed: dict[str, str] = {}

    async def read_transcript(self) -> None:
        for number, (_, payload) in enumerate(_split(bytes(self._transcript.data or b"")), 1):
            event = _parse(payload)
            self._note_ids(event, self._old_ids)
            if not _is_progress(event):
                self._expected[self._lane(event)].append(self._digest(event))
            if number % EVENTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def start(self, status: int, headers: Headers) -> None:
        if status != 200 or not is_event_stream(headers):
            raise _failed(f"its replay was answered with status {status}")

    async def write(self, data: bytes, *, last: bool) -> None:
        events = self._events.take(data, last=last)
        self._latest = events or self._latest
        fresh = b"".join(self._unsent(*one) for one in _split(events))
        cut = last and not self._dialect.ends(self._latest)
        if last and not cut and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        self._transcript.add(only_tokens(events) + fresh)
        if fresh or (last and not cut):
            await self._writer.write(fresh, last=last and not cut)
        if cut:
            raise Cut

    def _unsent(self, head: bytes, payload: bytes) -> bytes:
        """Return the event as the client should get it, or nothing if the client has it."""
        event = _parse(payload)
        lane = self._lane(event)
        if self._note_ids(event, self._new_ids):
            self._renamed |= zip(self._new_ids[lane], self._old_ids[lane], strict=False)
        if _is_progress(event):
            return b""
        if expected := self._expected[lane]:
            if expected.popleft() != self._digest(event):
                raise _failed("its replay gave another answer")
            return b""
        if payload == _DONE and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        if payload != _DONE:
            for holder, key in self._format.ids(event):
                holder[key] = self._renamed.get(holder[key], holder[key])
            payload = json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode()
        return b"%bdata: %b\n\n" % (head, payload)

    def _note_ids(self, event: Json, seen: dict[object, list[str]]) -> bool:
        """Return whether the event has an id that is new in its lane."""
        ids = seen[self._lane(event)]
        count = len(ids)
        for holder, key in self._format.ids(event):
            if holder[key] not in ids:
                ids.append(holder[key])
        return len(ids) > count

    def _lane(self, event: Json) -> object:
        return self._format.lane(event) if event else _DONE

    def _digest(self, event: Json) -> int:
        return hash(json.dumps(self._format.substance(event)))


def _failed(why: str) -> HTTPError:
    return HTTPError(502, f"llama-server died before it finished the answer, and {why}. Ask again.")


def _split(events: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the line that names each event, if any, and its data."""
    for event in without_tokens(events).split(b"\n\n"):
        head, found, payload = event.partition(b"data: ")
        # Pings are skipped, and so are the nulls with which the server marks a further prompt.
        if found and payload != b"null" and head != b"event: ping\n":
            yield head, payload


def _parse(payload: bytes) -> Json:
    try:
        event = {} if payload == _DONE else json.loads(payload)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise _failed("its stream cannot be compared with a replay")
    return event


def _is_progress(event: Json) -> bool:
    """These are not compared, since their number depends on what the worker had cached."""
    return "prompt_progress" in event
