"""The files of `SlotCache`, which are format 1. Blocking: call it from a thread.

llama-server restores a damaged file and then answers wrongly, so a file is named after its hash.
The name is SLOT-HASH-OWNER.bin, without the last part where there is no key or one without a name.
Its folder's name ends with its server's, so that no two workers write to one.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import filelock

from llamasup.binary.manifest import file_hash
from llamasup.plan.access import Access
from llamasup.plan.keys import NO_KEY
from llamasup.plan.worker_spec import WorkerSpec
from llamasup.supervisor.prompts.files import evict, make_disk_root
from llamasup.supervisor.prompts.identity import digest, slot_folder_prefix
from llamasup.system.folders import cache_folder


class CacheOwner:
    """A server's name among those that share the cache. It is the same after a restart."""

    def __init__(self, access: Access) -> None:
        self._address = f"{access.hosts} {access.port}"
        self._lock: filelock.BaseFileLock | None = None

    def name_for(self, model: str, replica: int) -> str:
        # Servers on a free port have the same address, and are told apart by a number.
        for number in itertools.count():
            if self._lock:
                break
            path = cache_folder() / "servers" / f"{digest([self._address, number], 12)}.lock"
            with contextlib.suppress(filelock.Timeout):
                lock = filelock.FileLock(path, blocking=False)
                lock.acquire()
                self._lock = lock
        assert self._lock is not None
        return digest([Path(self._lock.lock_file).name, model, replica], 12)

    def close(self) -> None:
        if self._lock:
            self._lock.release()


class SlotFiles:
    """One replica's files. Those of all replicas and servers share the limit."""

    def __init__(self, spec: WorkerSpec, owner: str) -> None:
        """Make this before the worker starts, since a file may be replaced while it runs."""
        self.root = make_disk_root()
        self._prefix = slot_folder_prefix(spec)
        self._folder = self.root / f"{self._prefix}-{owner}"
        self._limit = spec.settings.keep_cache or 0

    def open(self) -> None:
        """Apply the limit, which may be lower now, and give a new owner the newest files that fit.

        So a cache outlasts a change of port or name, and a folder without an owner is still read.
        """
        evict(self.root, self._limit)
        if self._folder.exists() or not (files := list(self.root.glob(f"{self._prefix}*/*.bin"))):
            return
        newest = max(files, key=lambda path: path.stat().st_mtime_ns)
        self._folder.mkdir(mode=0o700)
        for path in newest.parent.glob("*.bin"):
            (self._folder / path.name).hardlink_to(path)

    def files(self, slot: int) -> list[Path]:
        return sorted(self._folder.glob(f"{slot}-*.bin"))

    def is_whole(self, path: Path) -> bool:
        return path.stem.split("-")[1] == file_hash(path)

    def owner_of(self, path: Path, owners: Iterable[bytes]) -> bytes | None:
        """Return the one of these whose prompt the file holds."""
        slot, checksum, *_ = path.stem.split("-")
        return next((one for one in owners if _name(slot, checksum, one) == path.name), None)

    def put(self, slot: int, staged: Path, prompt_owner: bytes) -> None:
        """Take over the file that the server wrote, in place of the slot's earlier one."""
        if (size := staged.stat().st_size) > self._limit:
            raise OSError(f"its {size:,} bytes are more than --keep-cache allows")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        staged.chmod(0o600)
        target = self._folder / _name(str(slot), file_hash(staged), prompt_owner)
        partial = self._folder / f"{os.getpid()}.partial"
        try:
            shutil.move(staged, partial)  # a copy, if the user's folder is on another disk
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        self.forget(slot, keep=target)
        evict(self.root, self._limit)

    def forget(self, slot: int, keep: Path | None = None) -> None:
        for path in self.files(slot):
            if path != keep:
                path.unlink(missing_ok=True)


def _name(slot: str, checksum: str, prompt_owner: bytes) -> str:
    suffix = "" if prompt_owner == NO_KEY.prompt_owner else f"-{digest(prompt_owner.decode(), 16)}"
    return f"{slot}-{checksum}{suffix}.bin"
