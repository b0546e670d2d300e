"""Saved prompt caches on disk. Blocking: call it from a thread.

llama-server restores a file that was made with other weights, or damaged, and then answers
wrongly. So a file lies in a folder named after all that shaped it, and is named after its hash.
The folder's name ends with its owner's, so that no two workers write to one.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import filelock

from llamasup.binary.manifest import file_hash
from llamasup.models.gguf import file_version
from llamasup.options import roles
from llamasup.options.model import given
from llamasup.spec.access import Access
from llamasup.spec.worker import WorkerSpec, files_in_use
from llamasup.system.folders import cache_folder

FORMAT = 1
# Known not to shape the cache. Any other option does, until someone shows otherwise.
_HARMLESS = frozenset(
    {
        *("alias", "tags", "metrics", "props", "slots", "timeout", "threads_http", "log_colors"),
        *("threads", "threads_batch", "cache_ram", "sleep_idle_seconds", "slot_save_path"),
        *("n_predict", "seed", "samplers", "temp", "top_k", "top_p", "min_p", "repeat_penalty"),
    }
)


def _root() -> Path:
    """Make the folder private, since it holds conversations."""
    root = cache_folder() / "prompts"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


def _key(spec: WorkerSpec) -> str:
    options = {
        name: value
        for name, value in given(spec.options).items()
        if name not in _HARMLESS | roles.OURS
    }
    if not spec.header.count(".rope.scaling.original_context_length"):
        options.pop("ctx_size", None)  # only such models choose their RoPE factors by it
    variables = sorted(
        pair for pair in spec.environment.items() if re.match("LLAMA_|GGML_", pair[0])
    )
    identity = [
        FORMAT,
        options,
        variables,
        [gpu.description for gpu in spec.offload.gpus],
        [file_version(path) for path in files_in_use(spec.binary, spec.model, options)],
    ]
    return _digest(identity, 32)


def _digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:length]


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
            path = cache_folder() / "servers" / f"{_digest([self._address, number], 12)}.lock"
            with contextlib.suppress(filelock.Timeout):
                lock = filelock.FileLock(path, blocking=False)
                lock.acquire()
                self._lock = lock
        assert self._lock is not None
        return _digest([Path(self._lock.lock_file).name, model, replica], 12)

    def close(self) -> None:
        if self._lock:
            self._lock.release()


class PromptStore:
    """One replica's files. Those of all replicas and servers share the limit."""

    def __init__(self, spec: WorkerSpec, owner: str) -> None:
        """Make this before the worker starts, since a file may be replaced while it runs."""
        self.root = _root()
        self._prefix = f"v{FORMAT}-{_key(spec)}"
        self._folder = self.root / f"{self._prefix}-{owner}"
        self._limit = spec.settings.keep_cache

    def open(self) -> None:
        """Apply the limit, which may be lower now, and give a new owner the newest files that fit.

        So a cache outlasts a change of port or name, and a folder without an owner is still read.
        """
        self.evict()
        if self._folder.exists() or not (files := list(self.root.glob(f"{self._prefix}*/*.bin"))):
            return
        newest = max(files, key=lambda path: path.stat().st_mtime_ns)
        self._folder.mkdir(mode=0o700)
        for path in newest.parent.glob("*.bin"):
            (self._folder / path.name).hardlink_to(path)

    def files(self, slot: int) -> list[Path]:
        return sorted(self._folder.glob(f"{slot}-*.bin"))

    def is_whole(self, path: Path) -> bool:
        return path.stem.partition("-")[2] == file_hash(path)

    def put(self, slot: int, staged: Path) -> None:
        """Take over the file that the server wrote, in place of the slot's earlier one."""
        if (size := staged.stat().st_size) > self._limit:
            raise OSError(f"its {size:,} bytes are more than --keep-cache allows")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        staged.chmod(0o600)
        target = self._folder / f"{slot}-{file_hash(staged)}.bin"
        partial = self._folder / f"{os.getpid()}.partial"
        try:
            shutil.move(staged, partial)  # a copy, if the user's folder is on another disk
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        self.forget(slot, keep=target)
        self.evict()

    def forget(self, slot: int, keep: Path | None = None) -> None:
        for path in self.files(slot):
            if path != keep:
                path.unlink(missing_ok=True)

    def evict(self) -> None:
        """Delete the oldest files until the rest fit."""
        files = [(path.stat(), path) for path in self.root.glob("v*/*")]
        sizes = {status.st_ino: status.st_size for status, _ in files}  # Links share an inode.
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if status.st_ino in sizes and sum(sizes.values()) <= self._limit:
                break
            path.unlink(missing_ok=True)
            sizes.pop(status.st_ino, None)
