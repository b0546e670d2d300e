"""A private folder in memory that does not outlive us.

A guard removes it if we are killed. Should the guard be killed with us, the folder's lock is
free, and the next llamasup removes it. So does running this module, as the systemd unit does.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from pathlib import Path

from llamasup.system.process import Guard

PARENT = Path("/dev/shm")
_PREFIX = "llamasup-prompts-"


class MemoryFolder:
    def __init__(self) -> None:
        self.path = PARENT / f"{_PREFIX}{secrets.token_hex(8)}"
        self._guard: Guard | None = None
        self._lock: int | None = None  # the folder's descriptor

    def obstacle(self) -> str | None:
        return None if PARENT.is_dir() else f"there is no {PARENT}"

    def open(self) -> None:
        """Make the folder, or make it again: systemd-logind empties /dev/shm at a logout."""
        if self._lock is not None and os.fstat(self._lock).st_nlink:
            return
        self._unlock()
        remove_abandoned()
        self.path.mkdir(mode=0o700)
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._guard = self._guard or Guard([self.path])

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def close(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.path, ignore_errors=True)
        self._unlock()
        if self._guard:
            self._guard.end_group()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None


def remove_abandoned() -> None:
    for folder in PARENT.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as at_last:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            at_last.callback(os.close, lock)
            # An empty one may be new, and about to be locked.
            if os.fstat(lock).st_uid == os.geteuid() and any(folder.iterdir()):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


if __name__ == "__main__":
    remove_abandoned()
