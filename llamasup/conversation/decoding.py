"""Reading a request's JSON, with errors that name the field."""

import codecs
import re
from typing import Any, TypeVar, overload

import msgspec

Json = dict[str, Any]
Shape = TypeVar("Shape")

MAX_VALUES = 2_000_000  # A conversation of a million tokens has 100,000.
VALUE_BYTES = 40  # An empty object takes 72, and has two marks.
TOO_DEEP = "The request's JSON is nested too deeply. Flatten it."
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_LONE_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?!\\ud[c-f])|\\ud[c-f](?<!\\ud[89ab]..\\ud[c-f])..", re.IGNORECASE
)


class InvalidRequest(ValueError):
    """The request is malformed, or asks for something that cannot be done here."""


def parse_body(body: bytes) -> Json:
    if len(body) > MAX_VALUES and _marks(body) > MAX_VALUES < _marks(_STRING.sub(b"", body)):
        raise InvalidRequest(f"The request has over {MAX_VALUES:,} JSON values. Send fewer.")
    try:
        return msgspec.json.decode(_whole_characters(body.removeprefix(codecs.BOM_UTF8)), type=Json)
    except RecursionError:
        raise InvalidRequest(TOO_DEEP) from None
    except ValueError as error:
        text = f"The request's body is not valid JSON, or is no object ({error})."
        raise InvalidRequest(f"{text} Check its quoting.") from None


def decoded_size(body: bytes) -> int:
    """Return about the most memory that `parse_body` takes for it."""
    return len(body) + VALUE_BYTES * min(_marks(body), MAX_VALUES)


@overload
def read(value: object, shape: type[Shape], at: str = "") -> Shape: ...
@overload
def read(value: object, shape: object, at: str = "") -> Any: ...
def read(value: object, shape: Any, at: str = "") -> Any:
    """Convert the value that stands `at` a place in the request, such as "input[2]"."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, below = str(error).partition(" - at `$")
        place = (at + below.removesuffix("`")).removeprefix(".")
        subject = f'"{place}"' if place else "The request"
        raise InvalidRequest(f"{subject} is malformed: {problem}. Correct it.") from None


def take(body: Json, name: str, shape: Any) -> Any:
    """Remove a field, and return its checked value or None."""
    value = body.pop(name, None)
    return None if value is None else read(value, shape, name)


def unsupported(at: str, advice: str) -> InvalidRequest:
    return InvalidRequest(f'"{at}" is not supported. {advice}')


def without_nulls(fields: Json) -> Json:
    """To the APIs a null means "not set". The engine fails on some, and obeys others."""
    return {name: value for name, value in fields.items() if value is not None}


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _whole_characters(body: bytes) -> bytes:
    """An agent in JavaScript may cut a text inside an emoji, and then sends that at every turn."""
    if b"\\ud" not in body:
        return body
    plain = body.replace(b"\\\\", rb"\u005c")  # Now each backslash begins an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", plain)


def _marks(text: bytes) -> int:
    """Every value but the outermost follows one of these."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")
