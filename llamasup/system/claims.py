"""Which files are in use, so that `rm` and `prune` leave them alone.

A process shows what it runs, maps or has open. An idle server shows nothing of the binary and the
models that its next request needs, so it lists them in a file, which it keeps locked while it runs.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import psutil

from llamasup.system.folders import cache_folder


class Claim:
    """The files that this server needs. If the cache cannot be written, nothing is claimed."""

    def __init__(self) -> None:
        self._file: IO[str] | None = None

    def set(self, paths: Iterable[Path]) -> None:
        earlier, self._file = self._file, None
        with contextlib.suppress(OSError):
            list(_live_claims())  # This removes those of servers that were killed.
            _folder().mkdir(parents=True, exist_ok=True)
            file = self._file = tempfile.NamedTemporaryFile("w", dir=_folder())  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump({"pid": os.getpid(), "paths": [str(one.absolute()) for one in paths]}, file)
            file.flush()
        _close(earlier)

    def close(self) -> None:
        _close(self._file)


def files_in_use() -> dict[Path, str]:
    """Return a description of each file's user, by the file's real path and by its plain one."""
    used: dict[str, str] = {}
    for process in psutil.process_iter(["name"]):
        if process.pid != os.getpid():
            user = f"{process.info['name']} (process {process.pid})"
            used |= dict.fromkeys(_paths_of(process), user)
    for pid, paths in _live_claims():
        used |= dict.fromkeys(paths, f"llamasup (process {pid})")
    return {
        Path(one): user for path, user in used.items() for one in (path, os.path.realpath(path))
    }


def _paths_of(process: psutil.Process) -> Iterator[str]:
    """The arguments count too, since a server that does not map its model closes the file."""
    unreadable = contextlib.suppress(psutil.Error, OSError)
    arguments: list[str] = []
    with unreadable:
        arguments = process.cmdline()
        yield from filter(os.path.isabs, arguments)
        folder = process.cwd()
        yield from (str(Path(folder, one)) for one in arguments if one.endswith(".gguf"))
    with unreadable:
        yield from filter(None, [process.exe()])
    with unreadable:
        yield from (one.path for one in process.open_files())
    with unreadable:
        maps = process.memory_maps() if psutil.LINUX else ()
        yield from filter(os.path.isabs, (one.path for one in maps))


def _live_claims() -> Iterator[tuple[int, list[str]]]:
    for path in _folder().glob("tmp????????"):  # as tempfile names them
        # One that cannot be parsed is being written.
        with contextlib.suppress(OSError, ValueError), path.open() as file:
            claim = json.load(file)
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield claim["pid"], claim["paths"]
            else:
                path.unlink()


def _folder() -> Path:
    return cache_folder() / "claims"


def _close(file: IO[str] | None) -> None:
    with contextlib.suppress(OSError):
        if file:
            file.close()
