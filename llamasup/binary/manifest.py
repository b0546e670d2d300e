"""The record beside a built binary: what it was built from, and what was verified."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from llamasup.binary.backend import Backend
from llamasup.binary.pin import Pin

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
    beside: list[str] | None = None  # further files; None in a build from before those
    beside_sha256: dict[str, str] = {}  # by name; empty in a build from before those
    sha256: str

    def is_of(self, other: "Pin | Manifest") -> bool:
        """Tell if this was built from the same commit, with the same patches."""
        patches = other.patch_hashes if isinstance(other, Pin) else other.patches
        return (self.commit, self.patches) == (other.commit, patches)


def manifest_of(
    built: Path,
    pin: Pin,
    backend: Backend,
    variables: dict[str, str],
    cache: dict[str, str],
    *,
    devices: Sequence[str] = (),
    library_folders: Sequence[str] = (),
    beside: list[str] | None = None,
) -> Manifest:
    """Describe a file that has just been compiled. `cache` is CMake's."""
    return Manifest(
        version=pin.version,
        commit=pin.commit,
        tree=pin.tree,
        patches=pin.patch_hashes,
        backend=backend,
        cmake=variables,
        compiler=cache["CMAKE_CXX_COMPILER"],
        devices=[*devices],
        library_folders=[*library_folders],
        beside=beside,
        beside_sha256={name: file_hash(built.with_name(name)) for name in beside or ()},
        sha256=file_hash(built),
    )


def write(record: Manifest, path: Path) -> None:
    path.write_text(record.model_dump_json(indent=2), encoding="utf-8")


def read_manifest(binary: Path, name: str = FILE_NAME) -> Manifest | None:
    """The manifest of one of our builds; None for any other binary."""
    try:
        return Manifest.model_validate_json(binary.resolve().with_name(name).read_bytes())
    except (OSError, ValidationError):
        return None


def intact_manifest(binary: Path) -> Manifest | None:
    """None also if the binary is not the one that the manifest describes."""
    record = read_manifest(binary)
    return record if record and binary.exists() and record.sha256 == file_hash(binary) else None


def damaged_file(binary: Path, record: Manifest) -> Path | None:
    """Return the first of a manifest's files that is missing, or is not as it was built."""
    hashes = {**dict.fromkeys(record.beside or ()), **record.beside_sha256}
    for name, expected in {binary.name: record.sha256, **hashes}.items():
        path = binary.with_name(name)
        if not path.exists() or (expected and file_hash(path) != expected):
            return path
    return None


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
