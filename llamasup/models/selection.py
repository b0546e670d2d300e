"""Choosing, among a hub repository's files, the ones that were asked for."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from llamasup.errors import InputError
from llamasup.models.shards import shard_names

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0")
# What the converter reads. Never code, and never pickled weights.
_CONVERTER_INPUTS = (".safetensors", ".json", ".txt", ".model", ".tiktoken", ".jinja", "README.md")


def choose_gguf(files: Sequence[str], repository: str, quant: str | None) -> str | None:
    """The model's first file; None where the repository holds no GGUF model."""
    models = [
        name
        for name in _ggufs(files)
        if name == shard_names(name)[0] and not re.search("mmproj|imatrix", name, re.IGNORECASE)
    ]
    if not models:
        return None
    if quant is None:
        return _first_match(models, _PREFERRED_QUANTS) or models[0]
    if chosen := _first_match(models, [quant]):
        return chosen
    raise InputError(f"{repository} has no {quant} file. Choose from: {', '.join(models)}.")


def choose_projector(files: Sequence[str]) -> str | None:
    projectors = [name for name in _ggufs(files) if "mmproj" in name.lower()]
    return _first_match(projectors, _PREFERRED_PROJECTORS) or next(iter(projectors), None)


def converter_inputs(files: Sequence[str]) -> list[str]:
    """The files to convert from; none unless there are safetensors."""
    inputs = [
        name
        for name in files
        # Embedding models keep their pooling and dense layers in numbered folders.
        if name.endswith(_CONVERTER_INPUTS) and re.fullmatch(r"(\d+_\w+/)?[^/]+", name)
    ]
    return inputs if any(name.endswith(".safetensors") for name in inputs) else []


def _ggufs(files: Sequence[str]) -> list[str]:
    return sorted(name for name in files if PurePosixPath(name).suffix == ".gguf")


def _first_match(names: Sequence[str], quants: Sequence[str]) -> str | None:
    for quant in quants:
        # Whole words only: F16 is not BF16, and Q4_K is not Q4_K_M.
        pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[-./]", re.IGNORECASE)
        if matches := [name for name in names if pattern.search(name)]:
            return min(matches, key=len)
    return None
