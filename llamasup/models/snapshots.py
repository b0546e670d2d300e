"""The commits in a cached repository's folder. Reading them needs no slow import of the hub's."""

import contextlib
from pathlib import Path


def snapshots_in(folder: Path) -> list[Path]:
    """List the folders of the cached commits: main's first, and then the newest."""
    main = main_commit_in(folder)
    with contextlib.suppress(OSError):
        commits = filter(Path.is_dir, (folder / "snapshots").iterdir())
        return sorted(commits, key=lambda one: (one.name != main, -one.stat().st_mtime))
    return []


def main_commit_in(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        return (folder / "refs/main").read_text(errors="replace").strip()
    return None
