"""Adding keys to a model's table in a config file, with all else left as it is."""

import contextlib
import os
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Comment, Whitespace
from tomlkit.items import Table as TomlTable

from llamasup.errors import InputError
from llamasup.plan.config.config import read_config
from llamasup.plan.config.document import Document, read_document
from llamasup.system.files import read_text
from llamasup.tune.target import Table


def check_path(path: Path) -> None:
    """Refuse a path that cannot be written, before any time is spent."""
    real = Path(os.path.realpath(path))
    if path.suffix.lower() == ".gguf" or (real.exists() and not real.is_file()):
        raise InputError(f"--write {path} is not a config file. Name one, such as llamasup.toml.")
    if not real.parent.is_dir():
        raise InputError(f"--write {path} is in no existing folder. Make {real.parent} first.")
    if not all(os.access(one, os.W_OK) for one in (real.parent, real) if one.exists()):
        raise InputError(f"{path} or its folder is read-only. Allow writing, or leave --write out.")


def check_edit(path: Path, name: str, keys: Table) -> None:
    """Refuse a config that cannot be edited. A new key shows that, even if there is no other."""
    _edited(path, name, keys | {"a-new-key": 1})


def add_keys(path: Path, name: str, keys: Table) -> None:
    """Make the file and the table if need be. On any fault, the file stays as it was."""
    text, real = _edited(path, name, keys), Path(os.path.realpath(path))
    read_config(Document(tomllib.loads(text), path.absolute().parent, path, text)).raise_faults()
    if real.exists() and "\r\n" in read_text(real):
        text = text.replace("\n", "\r\n")
    with tempfile.TemporaryDirectory(prefix=f".{real.name}.", dir=real.parent) as folder:
        new = Path(folder, real.name)
        with new.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            with contextlib.suppress(PermissionError):  # Only root can keep another's file theirs.
                os.chown(new, real.stat().st_uid, real.stat().st_gid)
            shutil.copymode(real, new)
        elif any(key.endswith("-url") for key in keys):  # An address may hold a password.
            new.chmod(0o600)
        new.replace(real)


def _edited(path: Path, name: str, keys: Table) -> str:
    """Return the new text. The file is read afresh, as the user may have edited it meanwhile."""
    old = read_document(path) if path.exists() else Document({}, path.absolute().parent, path)
    models = old.table.get("models", {})
    table = models.get(name, {}) if isinstance(models, dict) else None
    if not isinstance(table, dict) or any(table.get(key, keys[key]) != keys[key] for key in keys):
        raise InputError(f"[models.{name}] in {path} has changed, so it is left alone. Tune again.")
    expected = {**old.table, "models": models | {name: table | keys}}
    text = ""
    with contextlib.suppress(TOMLKitError, tomllib.TOMLDecodeError):
        edited = _with_keys(old.text, name, keys)
        text = edited if tomllib.loads(edited) == expected else ""
    if not text:
        advice = f"Write the model as a table of its own, [models.{name}], or leave --write out."
        raise InputError(f"{path} is laid out in a way that cannot be edited safely. {advice}")
    return text


def _with_keys(text: str, name: str, keys: Table) -> str:
    text += "\n" if text and not text.endswith("\n") else ""
    document: Any = tomlkit.parse(text)
    if name not in document.get("models", {}):
        # At the end, the table comes between no comment and its subject.
        gap = "\n" if text.strip() else ""
        return text + gap + tomlkit.dumps({"models": {name: keys}})
    table = document["models"][name]
    # The comments at the end of a table are about the next one, so the keys go before them.
    body, trailing = table.value.body if isinstance(table, TomlTable) else [], []
    while body and isinstance(body[-1][1], Comment | Whitespace | TomlTable):
        trailing.append(body.pop())
    table.update(keys)
    body.extend(reversed(trailing))
    return tomlkit.dumps(document)
