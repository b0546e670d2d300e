"""Serving a dialect that no worker speaks.

The request is rewritten first and its answer last, so all that lies between them works as for any
other route: presets, the queue, pings, resuming and records.
"""

import itertools
import re
from collections.abc import Callable
from urllib.parse import quote

import msgspec
from starlette.types import Message

from llamasup.proxy.dialects import find_route
from llamasup.proxy.dialects.base import Json, Translation
from llamasup.proxy.http.response import (
    Headers,
    HTTPError,
    ResponseWriter,
    WorkerRefusal,
    is_event_stream,
)
from llamasup.proxy.request import Request
from llamasup.proxy.routing import ModelInfo
from llamasup.proxy.unsupported import IGNORED_HEADER

MAX_ANSWER_BYTES = 256 << 20  # some 12,000 embeddings of 1,024 values
MAX_IGNORED = 32  # A client chooses these names, and they go into a header.
_EVENT = re.compile(rb"^(data|error): (\{.*)$", re.MULTILINE)
_CANNOT_THINK = "The model's chat template has no place for thinking."


def translate(
    request: Request, model: ModelInfo, rewrite: Callable[[bytes], Translation]
) -> Translation:
    if request.method != "POST":
        raise HTTPError(405, "This route takes POST.")
    try:
        translation = rewrite(request.body)
    except ValueError as error:
        raise HTTPError(400, str(error)) from None
    if translation.wants_thinking and not model.can_think:
        translation.ignored["think"] = _CANNOT_THINK
    return translation


def reported(translation: Translation) -> dict[str, str]:
    """Return what it ignores, with names that are safe in a header and in the log."""
    first = itertools.islice(translation.ignored.items(), MAX_IGNORED)
    return {quote(name[:40]): reason for name, reason in first}


class TranslatingWriter(ResponseWriter):
    """It is written to in the worker's dialect, and writes to the client in the client's."""

    def __init__(self, client: ResponseWriter, translation: Translation) -> None:
        super().__init__({"type": "http"}, self._receive, find_route(translation.path)[0], [])
        self._client = client
        self._translation = translation
        self._stream = translation.stream  # None once the answer turns out to be no stream
        self._notes: Headers = []
        if ignored := reported(translation):
            self._notes.append((IGNORED_HEADER, ", ".join(ignored).encode()))
        self._held = bytearray()

    async def fail(self, error: HTTPError) -> None:
        await self._client.fail(error)

    async def _receive(self, message: Message) -> None:
        if "status" in message:
            await self._begin(message["headers"])
            return
        self._held += message["body"]
        is_last = not message["more_body"]
        if len(self._held) > MAX_ANSWER_BYTES:
            text = f"The answer is over {MAX_ANSWER_BYTES >> 20} MiB. Ask for less at once."
            raise HTTPError(413, text)
        if is_last or (self._stream and self._held.endswith(b"\n\n")):
            data, self._held = bytes(self._held), bytearray()
            try:
                await self._pass_on(data, is_last)
            except ValueError as error:
                raise HTTPError(502, str(error), final=True) from None

    async def _begin(self, headers: Headers) -> None:
        self._notes += [one for one in headers if one[0] in (IGNORED_HEADER, b"x-accel-buffering")]
        if is_event_stream(headers):
            kind = (b"content-type", self._client.dialect.stream_type)
            await self._client.start(self.status, [kind, *self._notes])
        else:
            self._stream = None

    async def _pass_on(self, data: bytes, is_last: bool) -> None:
        if self.status != 200:
            raise WorkerRefusal(self.status, data)
        if not self._stream:
            answer = self._translation.answer(msgspec.json.decode(data))
            await self._client.whole(200, msgspec.json.encode(answer), self._notes)
            return
        chunks: list[Json] = []
        for kind, payload in _EVENT.findall(data):
            event = msgspec.json.decode(payload)
            if error := event if kind == b"error" else event.get("error"):
                await self._write_chunks(chunks, last=False)
                raise WorkerRefusal(500, msgspec.json.encode({"error": error}))
            chunks += self._stream.event(event)
        if is_last:
            chunks.append(self._stream.end())
        await self._write_chunks(chunks or [self._stream.ping()], last=is_last)

    async def _write_chunks(self, chunks: list[Json], *, last: bool) -> None:
        separator = self._client.dialect.separator
        if data := b"".join(msgspec.json.encode(chunk) + separator for chunk in chunks):
            await self._client.write(data, last=last)
