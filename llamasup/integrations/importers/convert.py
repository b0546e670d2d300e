"""From another program's file to the text of ours."""

import os
import re
from pathlib import Path

import tomlkit

from llamasup.errors import InputError
from llamasup.integrations.importers.llama_swap import import_llama_swap
from llamasup.integrations.importers.presets import import_presets, is_a_preset_file
from llamasup.integrations.importers.result import Imported, Note, Table
from llamasup.integrations.importers.verify import verify_models
from llamasup.plan.checks.files import read_text
from llamasup.plan.config.config import VERSION, read_config
from llamasup.plan.config.document import Document

_MAY_HOLD_A_SECRET = re.compile(r"^(api-key|hf-token|env|[\w-]+-url) =|\.env\]$", re.MULTILINE)
_FIRST_KEYS = ("model", "hf-repo", "model-url", "server")


def convert(file: Path) -> tuple[str, list[str]]:
    """Return the config, and the notes on how it differs from that file. It lists those too."""
    text = read_text(file)
    if file.suffix.lower() not in (".yaml", ".yml") and is_a_preset_file(text):
        result = import_presets(file, text)
    else:
        result = import_llama_swap(file, text)
    if not result.models:
        raise InputError(f"No model of {file} could be carried over.", *_lines(result))
    verify_models(result)
    config = _config(result)
    for fault in read_config(Document(config, result.folder)).faults:
        result.note(Note.TO_FIX, "the config", fault)
    document = tomlkit.document()
    for line in _lines(result):
        document.add(tomlkit.comment(line))
    document.update(config)
    return tomlkit.dumps(document), _lines(result)


def write_new(path: Path, text: str) -> None:
    mode = 0o600 if _MAY_HOLD_A_SECRET.search(text) else 0o666
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(text.encode())
    except OSError as error:
        raise InputError(f"{path} was not written: {error.strerror}. Choose another -o.") from error


def _lines(result: Imported) -> list[str]:
    """A name from the file must neither end a comment nor steer the terminal."""
    return ["".join(filter(str.isprintable, " ".join(note.split()))) for note in result.notes()]


def _config(result: Imported) -> Table:
    # A model cannot unset a default, so a key that one of them lacks stays with the others.
    tables = result.models.values()
    defaults = {
        key: value for key, value in result.defaults.items() if all(key in one for one in tables)
    }
    models = {
        name: {
            key: table[key]
            for key in sorted(table, key=lambda key: key not in _FIRST_KEYS)
            if table[key] not in (defaults.get(key), {})
        }
        for name, table in result.models.items()
    }
    presets = {name: one for name, one in result.presets.items() if one["model"] in models}
    parts = {"defaults": defaults, "models": models, "presets": presets}
    return {"version": VERSION, **result.top, **{key: one for key, one in parts.items() if one}}
