"""Where llamasup keeps things, and how two processes share a place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from llamasup.events import Listener, Notice


def cache_folder() -> Path:
    """Holds builds, helper environments and converted models; all of it can be made again."""
    if home := os.environ.get("LLAMASUP_HOME"):
        # Resolved, because Ninja loops on a source tree that is reached through a link.
        return Path(os.path.expanduser(home), "cache").resolve()
    return platformdirs.user_cache_path("llamasup").resolve()


@contextmanager
def exclusive(target: Path, work: str, listener: Listener) -> Iterator[None]:
    """Be the only process that makes `target`. The wait ends when the other one does."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{target}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        listener(Notice(f"Waiting for another llamasup, which is {work}"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
