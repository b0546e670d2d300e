"""Reading a request's JSON, with errors that name the field."""

import codecs
import re
from typing import Any, TypeVar, overload

import msgspec

Json = dict[str, Any]
Shape = TypeVar("Shape")

# Each value becomes an object of some 70 bytes. A conversation of a million tokens has 100,000.
MAX_VALUES = 2_000_000
TOO_DEEP = "The request's JSON is nested too deeply. Flatten it."
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class InvalidRequest(ValueError):
    """The request is malformed, or asks for something that cannot be done here."""


def parse_body(body: bytes) -> Json:
    if len(body) > MAX_VALUES and _marks(body) > MAX_VALUES < _marks(_STRING.sub(b"", body)):
        raise InvalidRequest(f"The request has over {MAX_VALUES:,} JSON values. Send fewer.")
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=Json)
    except RecursionError:
        raise InvalidRequest(TOO_DEEP) from None
    except ValueError as error:
        text = f"The request's body is not valid JSON, or is no object ({error})."
        raise InvalidRequest(f"{text} Check its quoting.") from None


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


def _marks(text: bytes) -> int:
    """Every value but the outermost follows one of these."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")
