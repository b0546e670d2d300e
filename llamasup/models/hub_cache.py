"""The hub's cache, in the layout that `huggingface_hub` documents and llama.cpp shares."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants

from llamasup.models.shards import shard_names
from llamasup.models.snapshots import main_commit_in, snapshots_in


def repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def snapshots(repository: str) -> list[Path]:
    return snapshots_in(repository_folder(repository))


def snapshots_with(repository: str, names: Sequence[str]) -> dict[str, Path]:
    """Map the commits that hold all these files to their folders, in the order of `snapshots`."""
    return {
        folder.name: folder
        for folder in snapshots(repository)
        if all((folder / name).is_file() for name in names)
    }


def files_in(snapshot: Path) -> list[str]:
    """List a snapshot's files, without dangling links and split models that lack a shard."""
    names = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    return sorted(name for name in names if names.issuperset(shard_names(name)))


def main_commit(repository: str) -> str | None:
    return main_commit_in(repository_folder(repository))


def record_main(repository: str, commit: str) -> None:
    """Record which commit is main, for offline use. A read-only cache is left as it is."""
    reference = repository_folder(repository) / "refs/main"
    if main_commit(repository) != commit:
        with contextlib.suppress(OSError):
            reference.parent.mkdir(exist_ok=True)
            reference.write_text(commit)
