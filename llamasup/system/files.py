"""Noticing that a file changes."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil


class Stamp(NamedTuple):
    """What differs once a file has been written to or replaced, but not after a chmod or a link."""

    inode: int
    size: int
    modified_ns: int


def stamp(path: Path) -> Stamp | None:
    """Return None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def is_open_for_writing(path: Path) -> bool:
    """Look through the processes that we may inspect. Only Linux tells how a file is open."""
    real = os.path.realpath(path)
    for process in psutil.process_iter() if psutil.LINUX else ():
        with contextlib.suppress(psutil.Error, OSError):
            if any(one.path == real and one.mode != "r" for one in process.open_files()):
                return True
    return False
