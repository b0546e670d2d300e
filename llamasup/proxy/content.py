"""What we need to know of a request's body, found without holding up the other requests."""

import asyncio
import codecs
import contextlib
import re
from typing import Any

from pydantic_core import from_json

PARSED_BYTES = 1 << 20  # more at once could take tens of milliseconds
SCAN_BYTES = 256 << 10
FIELD_BYTES = 2048  # the most that one of the next can take
_DECIDING = (b'"model"', b'"stream"', b'"seed"', b'"id_slot"')
_DECIDING_FIELD = re.compile(
    rb'(%b)\s{0,64}:\s{0,64}("[^"]{0,1024}"|[-+.\w]{1,64}(?=[\s,}]))' % b"|".join(_DECIDING)
)
_MODEL_PART = re.compile(rb'(?im)^content-disposition:.*[; ]name="?model"?(;|\r?$)')


class Content:
    def __init__(self, data: bytes, fields: dict[str, Any] | None, is_abridged: bool) -> None:
        self.data = data
        self.fields = fields
        """Its JSON object, or a form's model. If it is neither, the worker says what is wrong."""
        self.is_abridged = is_abridged
        """Then `fields` has only the body's beginning, and the `_DECIDING` ones."""

    def get(self, name: str) -> Any:
        return self.fields.get(name) if self.fields else None


async def content_of(data: bytes, content_type: bytes) -> Content:
    if content_type[:10].lower() == b"multipart/":
        return Content(data, {"model": await _model_of_form(data, content_type)}, False)
    is_abridged = len(data) > PARSED_BYTES
    try:
        beginning = data[:PARSED_BYTES].removeprefix(codecs.BOM_UTF8)
        fields = from_json(beginning, allow_partial="trailing-strings" if is_abridged else False)
    except ValueError as error:
        # llama-server takes deeper nesting than this parser does.
        fields, is_abridged = {} if "recursion" in str(error) else None, True
    # One that is cut off must not be mended by the seed that takes its last character's place.
    is_cut = is_abridged and not data[-FIELD_BYTES:].rstrip().endswith(b"}")
    if is_cut or not isinstance(fields, dict):
        return Content(data, None, False)
    if is_abridged:
        known = list(fields)[:-1]  # the last may be cut
        missing = [name for name in _DECIDING if from_json(name) not in known]
        parsed = PARSED_BYTES - FIELD_BYTES if fields else 0
        fields |= await _deciding_fields(data, await _last_mention(data, missing, parsed))
    return Content(data, fields, is_abridged)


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


async def _last_mention(data: bytes, names: list[bytes], after: int) -> int:
    """About where one of these names last stands; 0 if none is after that place."""
    for end in range(len(data), max(after, 0), -SCAN_BYTES):
        start = max(end - SCAN_BYTES, after, 0)
        if any(data.find(name, start, end + FIELD_BYTES) >= 0 for name in names):
            return end
        await asyncio.sleep(0)
    return 0


async def _deciding_fields(data: bytes, until: int) -> dict[str, Any]:
    """Follows the nesting a piece at a time, with no loop over single values."""
    found, depth, in_string, start = {}, 0, False, 0
    while start < until:
        field = _DECIDING_FIELD.search(data, start + 1, start + SCAN_BYTES + FIELD_BYTES)
        end = field.start() if field else start + SCAN_BYTES
        piece = data[start:end]
        if (len(piece) - len(piece.rstrip(b"\\"))) % 2:  # never stop inside an escape
            piece, field = data[start : end + 1], None
        parts = piece.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        structure = b"".join(parts[in_string::2])
        depth += structure.count(b"{") - structure.count(b"}")
        in_string ^= len(parts) % 2 == 0
        if field and depth == 1 and not in_string:
            with contextlib.suppress(ValueError):
                found[from_json(field[1])] = from_json(field[2])
        start += len(piece)
        await asyncio.sleep(0)
    return found
