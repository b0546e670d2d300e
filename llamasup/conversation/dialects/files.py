"""A file that is attached to a message in OpenAI's APIs."""

import base64
import re

import msgspec

from llamasup.conversation.decoding import InvalidRequest, read, unsupported
from llamasup.conversation.request import Part, image_part, text_part

NO_FILES = "No files are stored here. Send the content itself."
ONLY_TEXT_FILES = "Only images and UTF-8 text are read. Send the file's text, or pictures of it."
_DATA_URL = re.compile(r"^data:[^,]*;base64,")


class _File(msgspec.Struct):
    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None


def file_parts(given: object, at: str) -> list[Part]:
    file = read(given, _File, at)
    if file.file_data is None:
        raise unsupported(f"{at}.{'file_url' if file.file_url else 'file_id'}", NO_FILES)
    name = [text_part(file.filename)] if file.filename else []
    if file.file_data.startswith("data:image/"):
        return [*name, image_part(file.file_data)]
    encoded = _DATA_URL.sub("", file.file_data)
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise InvalidRequest(f'"{at}.file_data" is not base64. Encode the file.') from None
    try:
        text = data.decode("utf-8-sig")
    except ValueError:
        raise unsupported(f"{at}.file_data", ONLY_TEXT_FILES) from None
    if text.startswith("%PDF-"):
        raise unsupported(f"{at}.file_data", ONLY_TEXT_FILES)
    return [*name, text_part(text)]
