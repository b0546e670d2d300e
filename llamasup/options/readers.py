"""Reading one value exactly. llama-server would read `12abc` as 12 and `0,7` as 0."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from llamasup.system.addresses import is_socket

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
HUB_PREFIX = "hf:"
DECIMAL = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

TRUTH = {
    **dict.fromkeys(("on", "true", "yes", "enabled", "1"), True),
    **dict.fromkeys(("off", "false", "no", "disabled", "0"), False),
}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class ScaledFile(NamedTuple):
    """An adapter or a control vector, and its strength."""

    path: Path
    scale: float


class LogitBias(NamedTuple):
    """A token id, and what to add to its logit; -inf bans the token."""

    token: int
    bias: float


def switch(value: object) -> bool:
    truth = TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise ValueError(f"{value!r} is neither on nor off. Use one of the two.")
    return truth


def whole(
    low: int, high: int = INT32_MAX, *, also: int | None = None, tokens: bool = False
) -> Callable[[object], int]:
    """A whole number in a range, or the special value `also`. Token counts may end in k."""
    allowed = f"{low} or more" if high == INT32_MAX else f"{low} to {high}"
    if also is not None:
        allowed += f", or {also}"

    def read(value: object) -> int:
        match = re.fullmatch(r"([+-]?[0-9]{1,20})([kK]?)", str(value).strip())
        if match is None or (match[2] and not tokens):
            example = ", such as 4096 or 32k" if tokens else ""
            raise ValueError(f"{value!r} is not a whole number. Write digits only{example}.")
        number = int(match[1]) * (1024 if match[2] else 1)
        if number > high:
            raise ValueError(f"{value} is too large. Use at most {high}.")
        if number < low and number != also:
            raise ValueError(f"{value} is out of range. Use {allowed}.")
        return number

    return read


def decimal(
    low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX, *, above: bool = False
) -> Callable[[object], float]:
    """A finite number in a range; `above` leaves `low` itself out."""

    def read(value: object) -> float:
        written = str(value).strip()
        if not re.fullmatch(DECIMAL, written):
            with_point = written.replace(",", ".")
            example = with_point if re.fullmatch(DECIMAL, with_point) else "0.5"
            raise ValueError(f"{value!r} is not a number. Write it with a point, as in {example}.")
        number = float(written)
        if number > high:
            raise ValueError(f"{value} is too large. Use at most {high:g}.")
        if number < low or (above and number == low):
            bound = "more than" if above else "at least"
            raise ValueError(f"{value} is too small. Use {bound} {low:g}.")
        return number

    return read


def size(value: object) -> int:
    """In bytes. G and GiB are powers of 1024, as for memory everywhere; GB is one of 1000."""
    match = re.fullmatch(
        r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?b?)|b)?", str(value).strip().lower(), re.ASCII
    )
    if match is None:
        raise ValueError(f"{value!r} is not a size. Write it as 500M, 2G or 2GiB.")
    base = 1000 if match[3] == "b" else 1024
    return round(float(match[1]) * int(base ** " kmgt".index(match[2] or " ")))


def duration(value: object) -> float:
    """In seconds, which a bare number stands for."""
    written = str(value).strip().lower()
    if not re.search("[smhd]", written):
        return decimal(0)(value)
    part = r"([0-9]+(?:\.[0-9]+)?) ?(ms|sec|s|min|m|h|d) ?"
    if not re.fullmatch(f"(?:{part})+", written):
        raise ValueError(f"{value!r} is not a duration. Write it as 20s, 10m or 1h30m.")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, written))


def gpu_layers(value: object) -> int | str:
    word = str(value).strip().lower()
    if word in ("auto", "all"):
        return word
    try:
        return whole(-1)(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a layer count. Use a number, auto or all.") from None


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"needs text, not {type(value).__name__}. Put the value in quotes.")
    if not value:
        raise ValueError("is empty. Give a value, or leave the option out.")
    if "\0" in value:
        raise ValueError("holds a NUL character, which no command line can carry. Remove it.")
    return value


def matching(pattern: str, form: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not re.fullmatch(pattern, text(value), re.DOTALL | re.ASCII):
            raise ValueError(f"{value!r} has the wrong form. Write {form}.")
        return text(value)

    return read


def credential(value: object) -> str:
    key = text(value).strip() if value != "" else ""
    if not key:
        raise ValueError("is empty, which is no protection. Give a key, or leave it out.")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("cannot be sent in an HTTP header. Use printable ASCII.")
    return key


def device(value: object) -> str:
    name = matching(r"[^,\s]+", "one name, such as CUDA0")(value)
    return "none" if name.lower() == "none" else name


def chat_template(value: object) -> str:
    """A template, or a built-in one's name in any letter case."""
    return text(value).lower() if re.fullmatch(r"[\w.-]+", text(value)) else text(value)


def url(value: object) -> str:
    if not re.fullmatch(r"https?://[^\s/]+/\S+", text(value)):
        raise ValueError("is not the address of a file. Write https://HOST/PATH.")
    return text(value)


def url_prefix(value: object) -> str:
    if value in ("", "/"):
        return ""
    return matching(r"(/[\w.~-]+)+/?", "a path such as /llm")(value).rstrip("/")


def json_object(value: object) -> str:
    """A JSON object, given as text or as a mapping."""
    try:
        written = json.dumps(dict(value)) if isinstance(value, Mapping) else text(value)
        parsed = json.loads(written)
        json.dumps(parsed, allow_nan=False)  # Python reads NaN; the server does not
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error}). Check its quoting.") from None
    if not isinstance(parsed, dict):
        raise ValueError('is not a JSON object. Write it as {"key": "value"}.')
    return written


def path(value: object) -> Path:
    written = text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return Path(os.path.expanduser(written))


def socket_path(value: object) -> Path:
    if not is_socket(str(value)):
        raise ValueError("is not of the form PATH.sock.")
    return path(value)


def model_source(value: object) -> Path | str:
    if isinstance(value, str) and value.startswith(HUB_PREFIX):
        return HUB_PREFIX + hub_repository(value)
    if isinstance(value, str) and re.match("https?://", value):
        raise ValueError("is an address. Use hf:OWNER/REPO[:QUANT] or --model-url.")
    return path(value)


def hub_repository(value: object) -> str:
    read = matching(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", "hf:OWNER/REPO or hf:OWNER/REPO:QUANT")
    return read(text(value).removeprefix(HUB_PREFIX))


def cpu_range(value: object) -> str:
    written = matching(r"\d*-\d*", "FIRST-LAST, such as 0-7")(value)
    first, last = written.split("-")
    if first and last and int(first) > int(last):
        raise ValueError(f"{written} holds no CPU. Write {last}-{first}.")
    return written


def layer_range(value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("needs two layers. Give the first and the last.")
    first, last = whole(0)(value[0]), whole(0)(value[1])
    if first > last:
        raise ValueError(f"{first} to {last} holds no layer. Swap the two.")
    return first, last


def scaled_file(value: object) -> ScaledFile:
    parts = value.rsplit(":", 1) if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise ValueError(f"{value!r} has no scale. Write FILE:SCALE, such as style.gguf:0.5.")
    return ScaledFile(path(parts[0]), decimal()(parts[1]))


def logit_bias(value: object) -> LogitBias:
    match = re.fullmatch(r"(\d+)([+-].+)", value) if isinstance(value, str) else None
    parts = match.groups() if match else value
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise ValueError(f"{value!r} has the wrong form. Write TOKEN+BIAS, such as 15043+1.")
    banned = str(parts[1]).lower() == "-inf"
    return LogitBias(whole(0)(parts[0]), -math.inf if banned else decimal()(parts[1]))
