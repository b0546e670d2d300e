"""The record beside a built binary: what it was built from, and what was verified."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from llamasup.binary.backend import Backend

FILE_NAME = "manifest.json"


class Manifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    version: str
    commit: str
    tree: str
    patches: dict[str, str]
    backend: Backend
    cmake: dict[str, str]
    compiler: str
    devices: list[str]
    library_folders: list[str] = []  # outside the build, and needed to run it
    beside: list[str] | None = None  # further programs; None in a build from before those
    sha256: str


def read_manifest(binary: Path) -> Manifest | None:
    """The manifest of one of our builds; None for any other binary."""
    try:
        return Manifest.model_validate_json(binary.resolve().with_name(FILE_NAME).read_bytes())
    except (OSError, ValidationError):
        return None


def intact_manifest(binary: Path) -> Manifest | None:
    """None also if the binary is not the one that the manifest describes."""
    record = read_manifest(binary)
    return record if record and binary.exists() and record.sha256 == file_hash(binary) else None


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
