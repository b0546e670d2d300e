"""The little of git that a build needs: running it, and its hash of a tree."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from llamasup.binary.toolchain import program_version
from llamasup.system.tools import run_tool

# Left behind by git, Python and the Finder; no part of any source.
NOT_SOURCE = frozenset({".git", "__pycache__", ".DS_Store"})


def git(folder: Path, *arguments: str | Path, on_line: Callable[[str], None] | None = None) -> None:
    program_version("git")  # names it, with how to install it, if it is missing
    run_tool(
        ["git", "-C", folder, *arguments],
        variables={
            # Inside someone's repository, `git apply` would skip our paths without a word.
            "GIT_CEILING_DIRECTORIES": str(folder.parent),
            "GIT_TERMINAL_PROMPT": "0",
            "LC_ALL": "C",
        },
        on_line=on_line,
    )


def tree_hash(folder: Path) -> str:
    """What `git write-tree` gives for these files, free of anyone's git settings."""
    return _object_id(b"tree", _tree_entries(folder)).hex()


def _tree_entries(folder: Path) -> bytes:
    entries: dict[bytes, bytes] = {}
    for path in folder.iterdir():
        if path.name in NOT_SOURCE:
            continue
        name = order = os.fsencode(path.name)
        if path.is_symlink():
            mode, kind, content = b"120000", b"blob", os.fsencode(path.readlink())
        elif path.is_dir():
            mode, kind, content = b"40000", b"tree", _tree_entries(path)
            order += b"/"
            if not content:
                continue
        else:
            mode = b"100755" if path.stat().st_mode & 0o100 else b"100644"
            kind, content = b"blob", path.read_bytes()
        entries[order] = b"%s %s\0%s" % (mode, name, _object_id(kind, content))
    return b"".join(entries[order] for order in sorted(entries))


def _object_id(kind: bytes, content: bytes) -> bytes:
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(content), content)).digest()
