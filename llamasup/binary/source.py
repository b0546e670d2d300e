"""The verified, patched and stamped source tree."""

import json
import re
import shutil
from pathlib import Path

from llamasup.binary.fetch import copy_source, download_source
from llamasup.binary.git import git, tree_hash
from llamasup.binary.pin import Pin, sources_of
from llamasup.errors import BuildError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.system.folders import exclusive
from llamasup.system.tools import ToolError

STAMP_FORMAT = 1


def prepare_source(pin: Pin, listener: Listener, source: Path | None = None) -> Path:
    """Return the patched tree, making it first unless its stamp proves that it is there."""
    tree, stamp = pin.folder / "source", pin.folder / "source.json"
    with exclusive(tree, "preparing the source", listener):
        if tree.exists():
            if stamp.exists() and stamp.read_bytes() == _stamp(pin, tree):
                return tree
            listener(Notice(f"{tree} does not match its stamp; making it again", Level.WARNING))
        # Work aside, so that a failure or an interruption leaves no half-patched tree.
        scratch = pin.folder / "source.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            if source:
                fresh = copy_source(source.resolve(), scratch)
            else:
                fresh = download_source(pin, scratch, listener)
            _verify(pin, fresh, source)
            shutil.rmtree(fresh / ".git", ignore_errors=True)
            (fresh / ".git").unlink(missing_ok=True)  # a submodule's is a file
            for patch in pin.patches:
                apply_patch(patch, fresh)
            for outdated in [tree, *pin.folder.glob("*.work")]:
                shutil.rmtree(outdated, ignore_errors=True)
            stamp.write_bytes(_stamp(pin, fresh))
            fresh.rename(tree)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return tree


def _stamp(pin: Pin, tree: Path) -> bytes:
    stamp = {
        "format": STAMP_FORMAT,
        "commit": pin.commit,
        "patches": pin.patch_hashes,
        "patched_tree": tree_hash(tree),
    }
    return json.dumps(stamp, indent=2).encode()


def _verify(pin: Pin, tree: Path, source: Path | None) -> None:
    found = tree_hash(tree)
    if found == pin.tree:
        return
    mismatch = f"is not the pinned llama.cpp: its tree hash is {found}, not {pin.tree}."
    if source:
        raise InputError(
            f"{source} {mismatch} Pass commit {pin.commit} with no file changed or added."
        )
    raise BuildError(f"The download {mismatch} Pass commit {pin.commit} with --source.")


def apply_patch(patch: Path, tree: Path) -> None:
    """Apply its hunks, and add its plain sources."""
    sources = sources_of(patch)
    if taken := [name for name in sources if (tree / name).exists()]:
        raise BuildError(
            f"The patch {patch.name} adds {', '.join(taken)}, which this source already has.\n"
            "No patch was kept. Rename the patch's file."
        )
    try:
        git(tree, "apply", "--whitespace=nowarn", patch)
    except ToolError as error:
        failed = re.findall(r"patch failed: (.+):(\d+)", str(error))
        hunks = ", ".join(f"hunk @@ -{line} of {file}" for file, line in failed)
        raise BuildError(
            f"The patch {patch.name} does not apply{f' ({hunks})' if hunks else ''}; {error}\n"
            "No patch was kept. Rebase it on this source."
        ) from error
    for name, path in sources.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, tree / name)
