"""The hub's cache, in the layout that `huggingface_hub` documents and llama.cpp shares."""

import contextlib
from pathlib import Path

from huggingface_hub import constants


def repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def snapshots(repository: str) -> list[Path]:
    """List the folders of the cached commits: main's first, and then the newest."""
    main = main_commit(repository)
    folders = filter(Path.is_dir, repository_folder(repository).glob("snapshots/*"))
    return sorted(folders, key=lambda folder: (folder.name != main, -folder.stat().st_mtime))


def files_in(snapshot: Path) -> list[str]:
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


def main_commit(repository: str) -> str | None:
    with contextlib.suppress(OSError):
        return (repository_folder(repository) / "refs/main").read_text(errors="replace").strip()
    return None
