"""Finding what a stopped download leaves in a GGUF file that is long enough, with a few reads.

llama-server loads such a file, and answers nonsense.
"""

import bisect
import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

SAMPLES = 32
SAMPLE_BYTES = 1024
# These have a row for each token, and the row of an unused token may be zeros.
_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")


class Tensor(NamedTuple):
    start: int  # in the file
    size: int  # 0 if its type is unknown
    name: str


class Damage(NamedTuple):
    cause: str
    is_certain: bool


def find_damage(file: int, tensors: Sequence[Tensor], alignment: int) -> Damage | None:
    """`file` is a descriptor, and `tensors` are in their order in it."""
    if not (tensors and tensors[-1].size):
        return None
    return _excess(file, tensors[-1].start + tensors[-1].size, alignment) or _zeros(file, tensors)


def _excess(file: int, end: int, alignment: int) -> Damage | None:
    """A download that starts over, but appends, leaves the whole file behind a part of it."""
    excess = os.fstat(file).st_size - end
    if excess < alignment:
        return None
    # The copy may or may not end with padding.
    padding, start = -end % alignment, os.pread(file, SAMPLE_BYTES, 0)
    for length in (excess, excess - padding):
        if os.pread(file, len(start), length) == start:
            return Damage(f"a second copy of it follows its first {length:,} bytes", True)
    return Damage(f"it is {excess - padding:,} bytes longer than its header says", False)


def _zeros(file: int, tensors: Sequence[Tensor]) -> Damage | None:
    """Many downloaders make a file at its full size, and then fill it in at several places."""
    first, end = tensors[0].start, tensors[-1].start + tensors[-1].size
    last = max(end - SAMPLE_BYTES, first)
    places = {first + (last - first) * index // SAMPLES for index in range(SAMPLES + 1)}
    with contextlib.suppress(OSError):  # A file system may know where nothing was written.
        places.add(min(os.lseek(file, first, os.SEEK_HOLE), last))
    blank = {place for place in places if _is_blank(file, place, end - place)}
    # No download stops just before the first weight. Such a file was made for measuring.
    if blank in (set(), places):
        return None
    # Zeros in a norm would switch off its whole layer, so no working model has them there.
    for tensor in tensors:
        if tensor.name.endswith("norm.weight") and _is_blank(file, tensor.start, tensor.size):
            return Damage(f"its weights are zeros around {tensor.name}", True)
    for place in sorted(blank, reverse=True):
        name = tensors[bisect.bisect_right(tensors, place, key=lambda one: one.start) - 1].name
        is_table = name.endswith(_VOCABULARY_TABLES) and not name.startswith("blk.")
        if place == last and not name.endswith(".bias"):
            # An adapter's matrix or a pruned expert may be zeros, but not a layer's own weights.
            is_dense = "blk." in name and name.endswith(".weight") and "_exps" not in name
            return Damage(f"it ends with zeros, in {name}", is_dense)
        if not (is_table or name.endswith(".bias")):
            return Damage(f"a part of {name} is zeros", False)
    return None


def _is_blank(file: int, start: int, size: int) -> bool:
    return size > 0 and not any(os.pread(file, min(size, SAMPLE_BYTES), start))
