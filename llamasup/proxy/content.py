"""What we need to know of a request's body, found without holding up the other requests."""

import asyncio
import contextlib
import functools
import json
import re
from typing import Any

# Parsing more than this at once would take tens of milliseconds.
MAX_PARSED_BYTES = 16 << 20
MAX_PARSED_VALUES = 100_000
SCAN_BYTES = 256 << 10
_MODEL_KEY = re.compile(rb'"model"\s{0,64}:\s{0,64}("[^"]{0,1024}")')
_MODEL_PART = re.compile(rb'(?im)^content-disposition:.*[; ]name="?model"?(;|\r?$)')


class Content:
    def __init__(self, data: bytes, content_type: bytes) -> None:
        self.data = data
        self._type = content_type

    @functools.cached_property
    def fields(self) -> dict[str, Any] | None:
        """Its JSON object; empty if it is too large to parse, and None if it is none."""
        if len(self.data) > MAX_PARSED_BYTES or self.data.count(b",") > MAX_PARSED_VALUES:
            return {}
        try:
            fields = json.loads(self.data.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return None  # the worker says what is wrong with it
        return fields if isinstance(fields, dict) else None

    @property
    def may_stream(self) -> bool:
        if b'"stream"' not in self.data or self.fields is None:
            return False
        return not self.fields or self.fields.get("stream") is True

    async def model(self) -> object:
        """The model that it names, if any."""
        if self._type.lower().startswith(b"multipart/"):
            return await _model_of_form(self.data, self._type)
        if len(self.data) > SCAN_BYTES or self.fields == {}:
            return await _model_of_large_json(self.data)
        return self.fields.get("model") if self.fields else None


async def _model_of_form(data: bytes, content_type: bytes) -> str | None:
    boundary = re.search(rb'(?i)boundary=(?:"([^"]+)"|([^;\s]+))', content_type)
    if boundary is None:
        return None
    mark = b"--" + (boundary[1] or boundary[2])
    start = data.find(mark)
    while start >= 0 and (end := data.find(b"\r\n" + mark, start + 1)) >= 0:
        head, _, value = data[start : min(end, start + 4096)].partition(b"\r\n\r\n")
        if _MODEL_PART.search(head):
            return value.decode(errors="replace")
        start = end
        await asyncio.sleep(0)
    return None


async def _model_of_large_json(data: bytes) -> object:
    """Follows the nesting a piece at a time, with no loop over single values."""
    depth, in_string, start = 0, False, 0
    while start < len(data):
        key = _MODEL_KEY.search(data, start + 1, start + SCAN_BYTES + 2048)
        end = key.start() if key else start + SCAN_BYTES
        piece = data[start:end]
        if (len(piece) - len(piece.rstrip(b"\\"))) % 2:  # never stop inside an escape
            piece, key = data[start : end + 1], None
        parts = piece.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        structure = b"".join(parts[in_string::2])
        depth += structure.count(b"{") - structure.count(b"}")
        in_string ^= len(parts) % 2 == 0
        if key and depth == 1 and not in_string:
            with contextlib.suppress(ValueError):
                return json.loads(key[1])
        start += len(piece)
        await asyncio.sleep(0)
    return None
