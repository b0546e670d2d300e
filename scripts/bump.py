"""Move the pin to another llama.cpp, saying what that changes. docs/bumping.md has the steps."""

import asyncio
import dataclasses
import re
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import tomlkit
import typer

from generate_options import generated_files
from live_contract import live_contract
from llamasup.binary.backend import Backend
from llamasup.binary.build import BINARY_NAME, BuildRequest, build
from llamasup.binary.fetch import copy_source, download_source, find_root, from_repository
from llamasup.binary.git import git, tree_hash
from llamasup.binary.manifest import file_hash, read_manifest
from llamasup.binary.pin import VENDOR_BUILD, Mirror, Pin, load_pin
from llamasup.binary.probe import read_flags
from llamasup.cli.common import reporting
from llamasup.errors import BuildError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.options.diff import diff
from llamasup.system.tools import ToolError
from source_changes import compare
from tiny_model import write_tiny_model


def main(
    ref: Annotated[
        str, typer.Argument(help="A full commit id or a tag; or a folder or an archive.")
    ],
    commit: Annotated[
        str | None, typer.Option(help="The commit of a tree that has no git history.")
    ] = None,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Stop before compiling.")
    ] = False,
) -> None:
    """Move the pin to REF. No file is changed unless every step succeeds."""
    with reporting() as console, tempfile.TemporaryDirectory() as folder:
        scratch, old = Path(folder).resolve(), load_pin()
        new, tree = candidate(old, ref, commit, scratch / "new")
        typer.echo(f"From {old.version} ({old.short_commit}) to {new.version} ({new.short_commit})")
        old_tree = _old_tree(old, scratch, console)
        changes = compare(old_tree, tree, old.patches, scratch)
        typer.echo(changes)
        if changes.failures:
            raise BuildError("\n".join(changes.failures.values()))
        if report_only:
            return

        before = _old_server(old, old_tree, console)
        after = build(new, BuildRequest(Backend.CPU, source=tree), console)
        flags = read_flags(after)
        _section("Options", [str(change) for change in diff(read_flags(before), flags)])
        model = write_tiny_model(scratch / "tiny.gguf")
        had, has = (asyncio.run(live_contract(binary, model)) for binary in (before, after))
        lines = [f"{'+' if line in has else '-'} {line}" for line in sorted(had ^ has)]
        _section("Reply keys and metric names", lines)

        files = generated_files(flags) | {VENDOR_BUILD / "pin.toml": pin_file(new)}
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        if new.mirror is None:
            console(Notice("The new pin has no mirror; see docs/bumping.md", Level.WARNING))
        typer.echo("\nThe pin has moved. Now run `make test-all`.")


def candidate(old: Pin, ref: str, commit: str | None, scratch: Path) -> tuple[Pin, Path]:
    """The pin that REF would be, and its unpatched tree."""
    scratch.mkdir()
    source = Path(ref).resolve()
    if source.exists():
        tree = copy_source(source, scratch)
    elif not re.fullmatch(r"\w[\w.-]*", ref):
        raise InputError(f"{ref} is neither a file, nor a folder, nor a commit or tag. Check it.")
    else:
        tree = from_repository(old.repository, ref, scratch / "checkout")
    files = tree_hash(tree)
    commit = _commit_of(find_root(source, source) if source.is_dir() else tree, files, commit)
    text = (tree / "CMakeLists.txt").read_text(encoding="utf-8")
    version = ".".join(re.findall(r"set\(LLAMA_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)\)", text))
    mirror = old.mirror if files == old.tree else _mirror(old, source)
    version = version or commit[:7]
    return dataclasses.replace(old, version=version, commit=commit, tree=files, mirror=mirror), tree


def _commit_of(checkout: Path, files: str, claimed: str | None) -> str:
    lines: list[str] = []
    try:
        git(checkout, "rev-parse", "HEAD", "HEAD^{tree}", on_line=lines.append)
    except ToolError:
        if claimed and re.fullmatch("[0-9a-f]{40}", claimed):
            return claimed
        raise InputError(
            "That tree has no git history. Give all 40 digits with --commit."
        ) from None
    commit, tree = lines[-2:]
    if tree != files:
        raise InputError(f"That tree differs from its commit, {commit}. Undo its changes.")
    if claimed not in (None, commit):
        raise InputError(f"That tree's history says that it is {commit}. Leave --commit out.")
    return commit


def _old_tree(old: Pin, scratch: Path, listener: Listener) -> Path:
    """Unpatched, and kept, since rebasing patches takes several runs."""
    kept = old.folder.with_name(f"unpatched-{old.short_commit}")
    if not (kept.exists() and tree_hash(kept) == old.tree):
        (scratch / "old").mkdir()
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(
            download_source(old, scratch / "old", listener),
            kept,
            ignore=shutil.ignore_patterns(".git"),
        )
    return kept


def _mirror(old: Pin, source: Path) -> Mirror | None:
    """A newer release of the mirror's package is the new pin's mirror."""
    package = old.mirror.requirement.partition("==")[0] if old.mirror else ""
    release = re.fullmatch(r"(\w+)-([\w.]+)\.tar\.gz", source.name)
    if release and release[1].replace("_", "-") == package:
        return Mirror(f"{package}=={release[2]}", file_hash(source))
    return None


def _old_server(old: Pin, tree: Path, listener: Listener) -> Path:
    """Any build of the old commit will do, as our patches may already be rebased past it."""
    for binary in sorted(old.folder.parent.glob(f"{old.short_commit}-*/cpu-*/{BINARY_NAME}")):
        if read_manifest(binary):
            return binary
    stock = dataclasses.replace(old, patches=())
    return build(stock, BuildRequest(Backend.CPU, source=tree), listener)


def pin_file(new: Pin) -> str:
    document = tomlkit.parse((VENDOR_BUILD / "pin.toml").read_text(encoding="utf-8"))
    document.update(version=new.version, commit=new.commit, tree=new.tree)
    if new.mirror:
        document.setdefault("mirror", {}).update(dataclasses.asdict(new.mirror))
    else:
        document.pop("mirror", None)
    return tomlkit.dumps(document)


def _section(title: str, lines: list[str]) -> None:
    typer.echo("\n  ".join([f"\n{title}:", *(lines or ["unchanged"])]))


if __name__ == "__main__":
    typer.run(main)
