"""Read outputs from stdin, and print the first one's fault. It imports little, to start quickly."""

import contextlib
import functools
import json
import operator
import re
import resource
import sys
from typing import Any

import jsonschema_rs

MAX_BYTES = 1 << 30
MAX_QUOTED = 300
# Clients take any of ISO 8601's durations, where JSON Schema has only some.
_DURATION = re.compile(r"-?P(?=.)([\d.,]+[YMWD]){0,4}(T([\d.,]+[HMS]){1,3})?")
_SETTINGS: dict[str, Any] = {
    "formats": {"duration": lambda text: bool(_DURATION.fullmatch(text))},
    "validate_formats": True,
    "offline": True,
}


class _Unreadable(Exception):
    pass


def fault(subject: str, schema: Any, text: str, prefill: str) -> str | None:
    try:
        _validator(schema).validate(_value(text, prefill))
    except _Unreadable as error:
        return f"The schema cannot be read: {error}. Correct it; no $ref is fetched."
    except jsonschema_rs.ValidationError as error:
        place = "/" + "/".join(map(str, error.instance_path))
        advice = "Ask again, and say that rule in the prompt: the grammar cannot enforce it."
        reason = error.message[-MAX_QUOTED:]
        return f"The model's {subject} breaks its schema at {place}: {reason}. {advice}"
    except (ValueError, RecursionError) as error:
        return f"The model's {subject} is no valid JSON ({error}). Ask again."
    return None


def _value(text: str, prefill: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return json.loads(prefill.lstrip().removeprefix("```json") + text)


def _validator(schema: Any) -> Any:
    """A keyword that is malformed in every draft, such as `"required": true`, demands nothing."""
    while True:
        try:
            return jsonschema_rs.validator_for(schema, **_SETTINGS)
        except jsonschema_rs.ValidationError as error:
            for older in (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator):
                with contextlib.suppress(jsonschema_rs.ValidationError):
                    return older(schema, **_SETTINGS)
            *parents, key = error.instance_path or ["$schema"]
            try:
                del functools.reduce(operator.getitem, parents, schema)[key]
            except (LookupError, TypeError):
                raise _Unreadable(error.message[:MAX_QUOTED]) from None


if __name__ == "__main__":
    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    faults = (fault(*output) for output in json.load(sys.stdin.buffer))
    sys.stdout.buffer.write(next(filter(None, faults), "").encode(errors="replace"))
