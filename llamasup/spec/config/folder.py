"""The config that a folder of GGUF files stands for."""

import re
from collections import Counter
from pathlib import Path

from llamasup.errors import InputError
from llamasup.models.gguf import read_header
from llamasup.models.shards import shard_names
from llamasup.spec.config.document import Document
from llamasup.spec.files import gguf_role

DEPTH = 3  # as in PUBLISHER/REPOSITORY/FILE


def folder_document(folder: Path) -> Document:
    """Name each model after its file. One alone in a folder with a projector gets that too."""
    roles = {
        path: _role(path)
        for depth in range(DEPTH)
        for path in sorted(folder.glob("*/" * depth + "*.[gG][gG][uU][fF]"))
        if _may_be_a_model(path.relative_to(folder))
    }
    models = [path for path, role in roles.items() if role is None]
    if not models:
        raise InputError(f"{folder} holds no GGUF model. Name another folder, or a llamasup.toml.")
    uses = Counter(_name(path.name) for path in models)
    tables = {}
    for path in models:
        table = {"model": path.absolute()}
        beside = [other for other in roles if other.parent == path.parent and other != path]
        if [roles[other] for other in beside] == ["mmproj"]:
            table["mmproj"] = beside[0].absolute()
        name = _name(path.name)
        tables[name if uses[name] == 1 else _name(str(path.relative_to(folder)))] = table
    return Document({"models": tables}, folder.absolute())


def _may_be_a_model(path: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.parts)
    return not hidden and shard_names(path.name)[0] == path.name


def _role(path: Path) -> str | None:
    try:
        return gguf_role(read_header(path))
    except InputError:
        return None  # It counts as a model, so that the checks report its fault.


def _name(file: str) -> str:
    return re.sub(r"(?i)(-00001-of-\d{5})?\.gguf$", "", file).replace(",", "_")
