"""The files of saved conversations, in folders under one root. Blocking: call it from a thread."""

import contextlib
import os
import re
import secrets
from pathlib import Path

from llamasup.system.folders import cache_folder

# The root may be a link to a disk with other files, so only folders that we named are ours.
_OUR_FOLDER = re.compile(r"v\d+-[0-9a-f]{32}(-[0-9a-f]+)*")


def disk_root() -> Path:
    return cache_folder() / "prompts"


def make_disk_root() -> Path:
    """Make the folder private, since it holds conversations."""
    disk_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    return disk_root()


def folders_in(root: Path) -> list[Path]:
    return [one for one in root.glob("v*") if _OUR_FOLDER.fullmatch(one.name)]


def size_of(root: Path) -> int:
    return sum({status.st_ino: status.st_size for status, _ in _oldest_first(root)}.values())


def evict(root: Path, limit: int) -> None:
    """Delete the oldest files until the rest fit."""
    files = _oldest_first(root)
    sizes = {status.st_ino: status.st_size for status, _ in files}  # Links share an inode.
    for status, path in files:
        if status.st_ino in sizes and sum(sizes.values()) <= limit:
            break
        path.unlink(missing_ok=True)
        sizes.pop(status.st_ino, None)


def set_limit(folder: Path, limit: int) -> None:
    """Make a worker's folder, and tell the worker how many bytes the whole root may hold."""
    folder.mkdir(mode=0o700, exist_ok=True)
    staged = folder / f"limit-{secrets.token_hex(4)}"
    try:
        staged.touch(mode=0o600)
        staged.write_text(str(limit))
        staged.replace(folder / "limit")
    finally:
        staged.unlink(missing_ok=True)


def move_all(source: Path, target: Path) -> None:
    for path in source.glob("*.bin"):
        with contextlib.suppress(FileNotFoundError):  # Another server was quicker.
            path.rename(target / path.name)


def _oldest_first(root: Path) -> list[tuple[os.stat_result, Path]]:
    files = []
    with contextlib.suppress(OSError):
        for path in (path for folder in folders_in(root) for path in folder.glob("*.*")):
            with contextlib.suppress(OSError):  # A worker has just deleted or renamed it.
                files.append((path.stat(), path))
    return sorted(files, key=lambda file: file[0].st_mtime_ns)
