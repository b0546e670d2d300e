"""Completing a cut stream from a replay of its request: exactly, or not at all.

A generation cannot be resumed from the middle and come out the same, but with the same seed it
can be made again from the start. Each event of the replay must equal the one that the client
already has; only what follows is sent, under the ids that the client knows.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator

from llamasup.proxy.dialects.base import Dialect, Json
from llamasup.proxy.response import Headers, HTTPError, ResponseWriter, is_event_stream
from llamasup.proxy.stream import Transcript, WholeEvents
from llamasup.supervisor.connection import Cut

RANDOM_SEEDS = (None, -1, 2**32 - 1)  # what llama-server takes for "pick one"
_DONE = b"[DONE]"


def with_seed(body: bytes, seed: int) -> list[bytes]:
    """Add a seed to a JSON object. Of two equal keys, llama-server takes the last."""
    return [body.rstrip()[:-1], b',"seed":%d}' % seed]


class Replay:
    """The sink for an attempt whose client has the beginning of its stream already."""

    def __init__(self, writer: ResponseWriter, dialect: Dialect, transcript: Transcript) -> None:
        assert dialect.chunks is not None
        self._writer = writer
        self._dialect = dialect
        self._format = dialect.chunks
        self._transcript = transcript
        self._events = WholeEvents()
        self._latest = b""
        self._ids: dict[object, object] = {}
        self._expected: dict[object, deque[int]] = defaultdict(deque)  # digests, by their lane
        for payload in _payloads(bytes(transcript.data or b"")):
            event = _parse(payload)
            for name, holder, key in self._format.ids(event):
                self._ids.setdefault(name, holder[key])
            if not _is_progress(event):
                self._expected[self._lane(event)].append(self._digest(event))

    def start(self, status: int, headers: Headers) -> None:
        if status != 200 or not is_event_stream(headers):
            raise _failed(f"its replay was answered with status {status}")

    async def write(self, data: bytes, *, last: bool) -> None:
        events = self._events.take(data, last=last)
        self._latest = events or self._latest
        fresh = b"".join(map(self._unsent, _payloads(events)))
        cut = last and not self._dialect.ends(self._latest)
        if last and not cut and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        if fresh or (last and not cut):
            self._transcript.add(fresh)
            await self._writer.write(fresh, last=last and not cut)
        if cut:
            raise Cut

    def _unsent(self, payload: bytes) -> bytes:
        """Return the event as the client should get it, or nothing if the client has it."""
        event = _parse(payload)
        if _is_progress(event):
            return b""
        if expected := self._expected[self._lane(event)]:
            if expected.popleft() != self._digest(event):
                raise _failed("its replay gave another answer")
            return b""
        if payload == _DONE and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        if payload != _DONE:
            for name, holder, key in self._format.ids(event):
                holder[key] = self._ids.get(name, holder[key])
            payload = json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode()
        return b"data: %s\n\n" % payload

    def _lane(self, event: Json) -> object:
        return self._format.lane(event) if event else _DONE

    def _digest(self, event: Json) -> int:
        return hash(json.dumps(self._format.substance(event)))


def _failed(why: str) -> HTTPError:
    return HTTPError(502, f"llama-server died before it finished the answer, and {why}. Ask again.")


def _payloads(events: bytes) -> Iterator[bytes]:
    """Skip the pings, and the nulls with which the server marks a further prompt's start."""
    lines = (line for line in events.split(b"\n") if line != b"data: null")
    return (line[6:] for line in lines if line.startswith(b"data: "))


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
