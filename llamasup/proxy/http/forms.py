"""The one field of an uploaded form that the proxy needs."""

import contextlib
import math
from typing import Any


def model_of_form(body: bytes, content_type: bytes) -> str | None:
    from python_multipart import create_form_parser  # Few requests need it, and it slows a start.

    names = []

    def on_field(field: Any) -> None:
        if field.field_name == b"model":
            names.append((field.value or b"").decode(errors="replace"))

    with contextlib.suppress(ValueError):
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
        create_form_parser({"Content-Type": content_type}, on_field, None, in_memory).write(body)
    return names[0] if names else None
