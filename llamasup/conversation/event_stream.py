"""The one parser of the engine's event streams, for the proxy and for the client."""

import msgspec

from llamasup.conversation.decoding import Json

MAX_LINE_BYTES = 64 << 20
_TOKENS = b": tokens"  # A patched worker lists the ids of an event's tokens in this comment.
_MICROS = b": micros "  # With them, it says how long the generation has taken.
_decode = msgspec.json.Decoder().decode


class EventParser:
    """Bytes in, however they are split, and events out. llama-server writes each on one line."""

    def __init__(self) -> None:
        self.has_ended = False
        self.error: Json | None = None  # the event that ended it, if that was an error
        self.micros = 0
        self._rest = bytearray()
        self._announced = b""  # These ids count only once their event has come too.
        self._tokens = bytearray()

    @property
    def tokens(self) -> list[int]:
        return list(map(int, self._tokens.split()))

    def feed(self, data: bytes) -> list[Json]:
        """Raise ValueError if the stream is malformed."""
        lines = data.split(b"\n")
        if self._rest and len(lines) > 1:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += lines.pop()
        if len(self._rest) > MAX_LINE_BYTES:
            raise ValueError(f"an event is over {MAX_LINE_BYTES >> 20} MiB")
        events = []
        for line in filter(None, lines):
            if line.startswith(_TOKENS):
                self._announced += line[len(_TOKENS) :]
            elif line.startswith(_MICROS):
                self.micros = int(line[len(_MICROS) :])
            elif self.error or not line.startswith((b"data:", b"error:")):
                continue
            elif (payload := line.partition(b":")[2].strip()) == b"[DONE]":
                self.has_ended = True
            elif not isinstance(event := _decode(payload), dict):
                continue  # A null marks the start of a further prompt.
            elif "error" in event or line.startswith(b"error:"):
                self.has_ended, self.error = True, event if "error" in event else {"error": event}
            else:
                self.has_ended = event.get("stop") is True
                self._tokens += self._announced
                self._announced = b""
                events.append(event)
        return events
