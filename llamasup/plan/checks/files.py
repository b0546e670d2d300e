"""Checking the files and folders that options name."""

import codecs
import os
from pathlib import Path
from typing import Any

from llamasup.errors import Fault, InputError
from llamasup.models.gguf import read_header
from llamasup.models.roles import ROLES, gguf_role
from llamasup.models.shards import read_parts
from llamasup.options.grammar import grammar_fault
from llamasup.options.model import Options, flag_name, given, marker, paths_in
from llamasup.options.readers import json_object
from llamasup.options.rules import is_jinja
from llamasup.options.values import Needs
from llamasup.system.files import read_text as read_text

_JSON_FILES = ("json_schema_file", "ui_config_file", "mcp_servers_config")
_NOUNS = {
    None: "a model",
    "mmproj": "a projector",
    "lora": "a LoRA adapter",
    "control_vector": "a control vector",
}
# The server keeps a byte order mark as text, so a file that has one is passed inline instead.
_INLINE_TWINS = {"grammar_file": "grammar", "chat_template_file": "chat_template"}


def file_faults(options: Options) -> dict[str, list[Fault]]:
    """Return the faults of all paths, by field. Of a GGUF file, only the header is read."""
    faults: dict[str, list[Fault]] = {}
    for field, value in given(options).items():
        needs = None if field == "extra" else marker(field, Needs)
        for path in paths_in(value) if needs else ():
            try:
                _check(field, path, needs, options)
            except InputError as error:
                label = "The model" if field == "model" else flag_name(field)
                faults.setdefault(field, []).append(Fault(f"{label} {error}", field))
    return faults


def without_byte_order_marks(options: Options) -> Options:
    changes: dict[str, Any] = {}
    for field, twin in _INLINE_TWINS.items():
        if (path := getattr(options, field)) and path.read_bytes().startswith(codecs.BOM_UTF8):
            changes |= {field: None, twin: read_text(path)}
    return options.replace(**changes)


def _check(field: str, path: Path, needs: Needs | None, options: Options) -> None:
    if needs is Needs.GGUF:
        _check_gguf(field, path, shards_are_listed=field == "model" and bool(options.shard))
    elif needs in (Needs.OUTPUT_FILE, Needs.OUTPUT_FOLDER):
        if not _is_writable(path.absolute(), is_folder=needs is Needs.OUTPUT_FOLDER):
            raise InputError(f"{path} cannot be written. Check its folder and its permissions.")
    elif not os.access(path, os.F_OK):
        raise InputError(f"{path} does not exist. Check the path.")
    elif needs is Needs.FOLDER:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Name one.")
    elif not path.is_file():  # a pipe would be drained by the dry run
        raise InputError(f"{path} is not a regular file, and is read more than once. Name one.")
    elif fault := _content_fault(field, path):
        raise InputError(f"{path} {fault}")


def _check_gguf(field: str, path: Path, shards_are_listed: bool) -> None:
    if field == "shard":
        read_header(path)
        return
    header = read_parts(path, shards_are_listed=shards_are_listed)[path]
    found = gguf_role(header)
    wanted = next((kind for kind in ROLES.values() if field.startswith(kind)), None)
    if found != wanted:
        use = f"Pass it with {flag_name(found)}." if found else "Name the right file."
        raise InputError(f"{path} is {_NOUNS[found]}, not {_NOUNS[wanted]}. {use}")


def _is_writable(path: Path, is_folder: bool) -> bool:
    nearest = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
    if nearest == path:
        return path.is_dir() == is_folder and os.access(path, os.W_OK)
    return (
        (is_folder or nearest == path.parent) and nearest.is_dir() and os.access(nearest, os.W_OK)
    )


def _content_fault(field: str, path: Path) -> str | None:
    if field == "grammar_file":
        return grammar_fault(read_text(path))
    if field == "chat_template_file" and not is_jinja(read_text(path)):
        return "holds no Jinja, so every prompt would be the same text. Name a template."
    if field in _JSON_FILES:
        text = read_text(path)
        try:
            json_object(text)
        except ValueError as error:
            return str(error)
    return None
