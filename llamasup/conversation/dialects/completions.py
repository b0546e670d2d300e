"""OpenAI's text completions, and the engine's own completions and infill. Nothing is translated."""

from llamasup.conversation.decoding import Json
from llamasup.conversation.dialects.base import Encoder, Lack, Translation, check_lacks

_LACKS = (
    Lack("suffix", "Use /infill to fill in the middle."),
    Lack("echo", "Put the prompt before the answer yourself."),
    Lack("best_of", 'Use "n", and choose.', is_asked_by=lambda value: value != 1),
)


def decode(body: Json) -> Translation:
    return Translation(body, _OpenAIEncoder, ignored=check_lacks(body, _LACKS))


def decode_native(body: Json) -> Translation:
    return Translation(body, _NativeEncoder)


class _NativeEncoder(Encoder):
    def __init__(self, settings: Json) -> None:
        self._streams = bool(settings.get("stream"))
        self._model = settings.get("model")
        self._replies: list[Json] = []

    def add(self, event: Json) -> bytes:
        if self._model and "model" in event:
            event["model"] = self._model
        if self._streams:
            return super().add(event)
        self._replies.append(event)
        return b""

    def whole(self) -> object:
        return self._replies[0] if len(self._replies) == 1 else self._replies


class _OpenAIEncoder(_NativeEncoder):
    _id: str | None = None  # After a crash, the next worker has its own.

    def add(self, event: Json) -> bytes:
        self._id = event["id"] = self._id or event.get("id")
        return super().add(event)

    def end(self) -> bytes:
        return b"data: [DONE]\n\n"
