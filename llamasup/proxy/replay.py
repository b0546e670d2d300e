"""Completing a cut stream from a replay of its request: exactly, or not at all.

A generation cannot be resumed from the middle and come out the same, but with the same seed it
can be made again from the start. Each event of the replay must equal the one that the client
already has; only what follows is sent, under the ids that the client knows.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from llamasup.channel import Channel, Cut
from llamasup.proxy.delivery import Transcript, WholeEvents, is_ending
from llamasup.proxy.reply import Headers, Refusal, Reply, is_event_stream

RANDOM_SEEDS = (None, -1, 2**32 - 1)  # what llama-server takes for "pick one"
_DONE = b"[DONE]"


def with_seed(body: bytes, seed: int) -> list[bytes]:
    """The JSON object with this seed. Of two equal keys, llama-server takes the last."""
    return [body.rstrip()[:-1], b',"seed":%d}' % seed]


class Completion:
    """The sink for a replay."""

    def __init__(
        self, reply: Reply, transcript: Transcript, on_events: Callable[[bytes], None]
    ) -> None:
        self.status = 0
        self._reply = reply
        self._transcript = transcript
        self._on_events = on_events
        self._events = WholeEvents()
        self._latest = b""
        self._identity: dict[str, Any] = {}
        self._call_ids: dict[tuple[int, int], str] = {}
        # By choice, since several choices need not come interleaved the same way twice.
        self._expected: dict[object, deque[int]] = defaultdict(deque)
        for payload in _payloads(bytes(transcript.data or b"")):
            event = _parse(payload)
            self._identity = self._identity or {
                key: event[key] for key in ("id", "created") if key in event
            }
            for key, call in _tool_calls(event):
                self._call_ids.setdefault(key, call["id"])
            if not _is_progress(event):
                self._expected[_choice(event)].append(_substance(event))

    def start(self, status: int, headers: Headers) -> None:
        self.status = status
        if status != 200 or not is_event_stream(headers):
            raise _failed(f"its replay was answered with status {status}")

    async def write(self, data: bytes, *, last: bool) -> None:
        events = self._events.take(data, last=last)
        self._latest = events or self._latest
        fresh = b"".join(map(self._unsent, _payloads(events)))
        cut = last and not is_ending(self._latest)
        if last and not cut and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        if fresh or (last and not cut):
            self._transcript.add(fresh)
            await self._reply.write(fresh, last=last and not cut)
        if cut:
            raise Cut
        self._on_events(fresh)

    def offer_a_bypass(self, channel: Channel) -> None:
        """Never: each event is rewritten."""

    def _unsent(self, payload: bytes) -> bytes:
        """The event as the client should get it; nothing if it has it."""
        event = _parse(payload)
        if _is_progress(event):
            return b""
        if expected := self._expected[_choice(event)]:
            if expected.popleft() != _substance(event):
                raise _failed("its replay gave another answer")
            return b""
        if payload == _DONE and any(self._expected.values()):
            raise _failed("its replay ended sooner")
        if payload != _DONE:
            event.update((key, value) for key, value in self._identity.items() if key in event)
            for key, call in _tool_calls(event):
                call["id"] = self._call_ids.get(key, call["id"])
            payload = json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode()
        return b"data: %s\n\n" % payload


def _failed(why: str) -> Refusal:
    return Refusal(502, f"llama-server died before it finished the answer, and {why}. Ask again.")


def _payloads(events: bytes) -> Iterator[bytes]:
    """Without the pings, and the nulls with which the server marks a further prompt's start."""
    lines = (line for line in events.split(b"\n") if line != b"data: null")
    return (line[6:] for line in lines if line.startswith(b"data: "))


def _parse(payload: bytes) -> dict[str, Any]:
    try:
        event = {"done": True} if payload == _DONE else json.loads(payload)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise _failed("its stream cannot be compared with a replay")
    return event


def _is_progress(event: dict[str, Any]) -> bool:
    """How many of these there are depends on what the worker had cached."""
    return "prompt_progress" in event


def _choice(event: dict[str, Any]) -> object:
    if event.get("choices"):
        return event["choices"][0].get("index")
    return event.get("index", "done" if "done" in event else "usage")


def _tool_calls(event: dict[str, Any]) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    for choice in event.get("choices") or ():
        for call in choice.get("delta", {}).get("tool_calls") or ():
            if call.get("id"):
                yield (choice.get("index"), call.get("index")), call


def _substance(event: dict[str, Any]) -> int:
    """A digest of what was generated, without ids, timings and probabilities."""
    said = [event.get(key) for key in ("content", "tokens", "stop", "error")]
    for choice in event.get("choices") or ():
        delta = dict(choice.get("delta") or {})
        delta["tool_calls"] = [call | {"id": None} for call in delta.get("tool_calls") or ()]
        said += [delta, choice.get("text"), choice.get("finish_reason")]
    return hash(json.dumps(said))
