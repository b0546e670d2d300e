"""Read claims from stdin, and print the first one's fault. It imports little, to start quickly."""

import functools
import json
import operator
import resource
import sys
from typing import Any

import jsonschema_rs

MAX_BYTES = 1 << 30
MAX_QUOTED = 300


class _Unreadable(Exception):
    pass


def fault(subject: str, schema: Any, text: str) -> str | None:
    try:
        value = json.loads(text)
    except ValueError as error:
        return f"The model's {subject} is no valid JSON ({error}). Ask again."
    try:
        _validator(schema).validate(value)
    except _Unreadable as error:
        return f"The schema cannot be read: {error}. Correct it; no $ref is fetched."
    except jsonschema_rs.ValidationError as error:
        place = "/" + "/".join(map(str, error.instance_path))
        advice = "Ask again, and say that rule in the prompt: the grammar cannot enforce it."
        reason = error.message[-MAX_QUOTED:]
        return f"The model's {subject} breaks its schema at {place}: {reason}. {advice}"
    return None


def _validator(schema: Any) -> Any:
    """A keyword that is itself malformed, such as `"required": true`, demands nothing."""
    while True:
        try:
            return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
        except jsonschema_rs.ValidationError as error:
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
    faults = (fault(*claim) for claim in json.load(sys.stdin.buffer))
    sys.stdout.buffer.write(next(filter(None, faults), "").encode(errors="replace"))
