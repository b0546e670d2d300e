"""A bounded reader of GGUF headers. The `gguf` package takes seconds for what this skips."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from llamasup.errors import InputError

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 20
MAX_STRINGS = 1 << 23  # in all arrays together; a large vocabulary has under a million
MAX_KEPT_BYTES = 16 << 20
LONGEST_KEPT_STRING = 1 << 20

_STRING, _ARRAY = 8, 9
_SCALARS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}.items()
}
_U32, _U64 = _SCALARS[4], _SCALARS[10]
# By ggml's type id: weights in a block, and bytes in a block.
BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    2: (32, 18),
    3: (32, 20),
    6: (32, 22),
    7: (32, 24),
    8: (32, 34),
    10: (256, 84),
    11: (256, 110),
    12: (256, 144),
    13: (256, 176),
    14: (256, 210),
    15: (256, 292),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    19: (256, 50),
    20: (32, 18),
    21: (256, 110),
    22: (256, 82),
    23: (256, 136),
    24: (1, 1),
    25: (1, 2),
    26: (1, 4),
    27: (1, 8),
    28: (1, 8),
    29: (256, 56),
    30: (1, 2),
    34: (256, 54),
    35: (256, 66),
    39: (32, 17),
    40: (64, 36),
    41: (128, 18),
    42: (64, 18),
    43: (1, 1),
}
_IMPOSTORS = {
    b"version https://git-lfs": "It is a Git LFS pointer; run `git lfs pull`.",
    b"<": "It is a web page; download the file itself.",
    b"tjgg": "It is in the GGML format that came before; get a GGUF of the model.",
    b"lmgg": "It is in the GGML format that came before; get a GGUF of the model.",
}

Value = bool | int | float | str


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]  # without arrays and very long strings

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def count(self, key: str) -> int | None:
        """A whole number. A leading dot stands for the architecture's prefix."""
        value = self.metadata.get(self.architecture + key if key.startswith(".") else key)
        return value if isinstance(value, int) else None


class _Damaged(Exception):
    pass


def read_header(path: Path) -> Header:
    """Read the header, and check that the file is as long as it says."""
    try:
        if not path.is_file():
            raise InputError(_not_a_file(path))
        with path.open("rb") as file:
            _check_magic(path, file)
            return _Reader(file).header()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its path.") from error
    except EOFError as error:
        raise InputError(f"{path} is cut short: {error}. Download or copy it again.") from None
    except _Damaged as error:
        raise InputError(f"{path} has a damaged header: {error}. Download it again.") from None


def _not_a_file(path: Path) -> str:
    if path.exists():
        return f"{path} is {'a folder' if path.is_dir() else 'no regular file'}. Name a GGUF file."
    like_a_repository = len(path.parts) == 2 and path.suffix != ".gguf"
    hub = f", or write hf:{path} for the hub" if like_a_repository else ""
    return f"{path} does not exist. Check the path{hub}."


def _check_magic(path: Path, file: BinaryIO) -> None:
    start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if not start.startswith(b"GGUF"):
        known = (advice for magic, advice in _IMPOSTORS.items() if start.startswith(magic))
        advice = next(known, "Name a GGUF, or hf:OWNER/REPO to have safetensors converted.")
        raise InputError(f"{path} is not a GGUF file. {advice}")
    file.seek(4)


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._strings_left = MAX_STRINGS
        self._bytes_left = MAX_KEPT_BYTES

    def header(self) -> Header:
        if (version := self._integer(_U32)) not in (2, 3):
            raise _Damaged(f"its version is {version}, and only 2 and 3 can be loaded")
        tensors, keys = self._integer(_U64), self._integer(_U64)
        if tensors > MAX_TENSORS or keys > MAX_KEYS:
            raise _Damaged(f"it claims {tensors} tensors and {keys} keys")
        metadata = {}
        for _ in range(keys):
            key, value = self._string(), self._value(self._integer(_U32))
            if key is not None and value is not None:
                metadata[key] = value
        header = Header(metadata)
        data_size = max((self._tensor_end() for _ in range(tensors)), default=0)
        alignment = header.count("general.alignment") or 32
        expected = self._file.tell() + -self._file.tell() % alignment + data_size
        if data_size and self._size < expected:
            raise EOFError(f"it has {self._size:,} bytes of {expected:,}")
        return header

    def _tensor_end(self) -> int:
        self._skip(self._integer(_U64))
        if (rank := self._integer(_U32)) > 4:
            raise _Damaged(f"a tensor has {rank} dimensions")
        weights = math.prod(self._integer(_U64) for _ in range(rank))
        # Of a type that is newer than this table, only the start is known.
        block_weights, block_bytes = BLOCKS.get(self._integer(_U32), (1, 0))
        return self._integer(_U64) + weights // block_weights * block_bytes

    def _value(self, kind: int) -> Value | None:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            self._skip_array(self._integer(_U32), self._integer(_U64))
            return None
        if kind not in _SCALARS:
            raise _Damaged(f"a value has the unknown type {kind}")
        value: Value = _SCALARS[kind].unpack(self._read(_SCALARS[kind].size))[0]
        return value

    def _skip_array(self, kind: int, length: int) -> None:
        if kind in _SCALARS:
            self._skip(length * _SCALARS[kind].size)
            return
        self._strings_left -= length
        if kind != _STRING or self._strings_left < 0:
            raise _Damaged(f"an array has {length} items of type {kind}")
        for _ in range(length):
            self._skip(self._integer(_U64))

    def _string(self) -> str | None:
        length = self._integer(_U64)
        if length > LONGEST_KEPT_STRING:
            self._skip(length)
            return None
        self._bytes_left -= length
        if self._bytes_left < 0:
            raise _Damaged(f"its text is over {MAX_KEPT_BYTES >> 20} MiB")
        return self._read(length).decode(errors="replace")

    def _integer(self, layout: struct.Struct) -> int:
        return int.from_bytes(self._read(layout.size), "little")

    def _read(self, length: int) -> bytes:
        data = self._file.read(length)
        if len(data) < length:
            raise EOFError("it ends inside its header")
        return data

    def _skip(self, length: int) -> None:
        if length > self._size or self._file.seek(length, os.SEEK_CUR) > self._size:
            raise EOFError("it ends inside its header")
