"""Reading a text file, and noticing that a file changes."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from llamasup.errors import InputError

MAX_TEXT_BYTES = 16 << 20


class Stamp(NamedTuple):
    """What differs once a file has been written to or replaced, but not after a chmod or a link."""

    inode: int
    size: int
    modified_ns: int


def read_text(path: Path) -> str:
    """Read a user's UTF-8 text file, without its byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB. Check that it is the file.")
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")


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
