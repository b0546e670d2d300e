"""Telling if a file that is not a GGUF holds what its option takes.

llama-server accepts most of these mistakes, and then does without the file or answers wrongly.
"""

import json
import struct
from collections.abc import Callable
from pathlib import Path

from llamasup.options.grammar import grammar_fault
from llamasup.options.readers import json_object
from llamasup.options.rules import is_jinja
from llamasup.system.files import read_text

# A schema that has none of these at its top allows any answer.
_SCHEMA_KEYWORDS = (
    *("type", "properties", "additionalProperties", "items", "prefixItems", "$ref"),
    *("enum", "const", "anyOf", "oneOf", "allOf", "pattern", "format", "minLength", "maxLength"),
)
_WRAPPERS = ("json_schema", "function")  # the types of a response_format and of a tool
_NGRAM_RECORD = struct.Struct("<4ii")  # four tokens, and how many pairs of 8 bytes follow them


def content_fault(field: str, path: Path) -> str | None:
    """Return the rest of a sentence that starts with the path."""
    check = _CHECKS.get(field)
    try:
        return check(path) if check else None
    except ValueError as error:
        return str(error)


def _object_in(path: Path) -> dict[str, object]:
    return dict(json.loads(json_object(read_text(path))))


def _grammar(path: Path) -> str | None:
    return grammar_fault(read_text(path))


def _template(path: Path) -> str | None:
    text = read_text(path).lstrip()
    if not is_jinja(text):
        return "holds no Jinja, so every prompt would be the same text. Name a template."
    if text.lower().startswith(("<!doctype", "<html")):
        return "is a web page. Download the template itself."
    if text.startswith("{") and text[1:].lstrip().startswith('"'):
        return 'is JSON. Save the text of its "chat_template" in a file of its own, and name that.'
    if "messages" not in text:
        return "never reads `messages`, so the model would see no chat. Name a Jinja chat template."
    return None


def _schema(path: Path) -> str | None:
    schema = _object_in(path)
    if schema.get("type") in _WRAPPERS or (schema and schema.keys().isdisjoint(_SCHEMA_KEYWORDS)):
        return 'is not a JSON schema. Name the schema alone, such as {"type": "object", ...}.'
    return None


def _ui_config(path: Path) -> None:
    _object_in(path)


def _mcp_servers(path: Path) -> str | None:
    if (config := _object_in(path)) and not isinstance(config.get("mcpServers"), dict):
        return 'names no servers. Write them as {"mcpServers": {"NAME": {"command": ...}}}.'
    return None


def _lookup_cache(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(_NGRAM_RECORD.size)
    pairs = _NGRAM_RECORD.unpack(start)[-1] if len(start) == _NGRAM_RECORD.size else 0
    if start and not 0 < pairs * 8 <= path.stat().st_size - len(start):
        return "is not a lookup cache. Name one that llama-lookup-create has written."
    return None


def _log(path: Path) -> str | None:
    with path.open("rb") as file:
        is_a_model = file.read(4) == b"GGUF"
    return "is a GGUF file, which the log would damage. Name another." if is_a_model else None


_CHECKS: dict[str, Callable[[Path], str | None]] = {
    "grammar_file": _grammar,
    "chat_template_file": _template,
    "json_schema_file": _schema,
    "ui_config_file": _ui_config,
    "mcp_servers_config": _mcp_servers,
    "lookup_cache_static": _lookup_cache,
    "lookup_cache_dynamic": _lookup_cache,
    "log_file": _log,
}
