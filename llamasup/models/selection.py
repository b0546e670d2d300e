"""Choosing, among a hub repository's files, the ones that were asked for."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from llamasup.errors import Fault, InputError
from llamasup.models.shards import shard_names
from llamasup.options.generated import SpecType

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0")
# What the converter reads. Never code, and never pickled weights.
_CONVERTER_INPUTS = (".safetensors", ".json", ".txt", ".model", ".tiktoken", ".jinja", "README.md")
# The word in the name of each type's draft head, in upstream's order of preference. Case matters,
# as "-MTP-" marks a whole model that has its head built in.
_HEADS = {
    SpecType.DRAFT_MTP: "mtp-",
    SpecType.DRAFT_DSPARK: "dspark-",
    SpecType.DRAFT_DFLASH: "dflash-",
    SpecType.DRAFT_DFLASH2: "dflash-",
    SpecType.DRAFT_LILICORR: "dflash-",
    SpecType.DRAFT_EAGLE3: "eagle3-",
}
_QUANT = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z\d]+)*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP\d(?:_MOE)?))"
    r"(?=[-./])",
    re.IGNORECASE,
)


def is_side_file(name: str) -> bool:
    """Tell by its name if a file is a projector, an importance matrix or a draft head."""
    file = PurePosixPath(name).name
    return bool(re.search("mmproj|imatrix", file, re.IGNORECASE) or spec_type_of(file))


def starts_as_a_side_file(name: str) -> bool:
    return is_side_file(re.split(r"[-._]", PurePosixPath(name).name)[0] + "-")


def spec_type_of(name: str) -> SpecType | None:
    """Return the --spec-type that runs this file, or None if it is no draft head."""
    file = PurePosixPath(name).name
    return next((kind for kind, word in _HEADS.items() if word in file), None)


def quant_of(name: str) -> str | None:
    """Return the quantization in a GGUF file's name or folder, as QUANT would name it."""
    found: list[str] = _QUANT.findall(name)
    return found[-1].upper() if found else None


def choose_gguf(files: Sequence[str], repository: str, quant: str | None) -> str | None:
    """Return the model's first file, or None if the repository holds no GGUF model."""
    ggufs = [name for name in _ggufs(files) if not _is_projector(name)]
    models = [name for name in ggufs if not is_side_file(name)]
    if not models or is_side_file(f"{quant}-"):
        # A whole model may be called NAME-mtp-Q8_0 or NAME-imatrix-Q8_0.
        models = [name for name in ggufs if quant_of(name) and not starts_as_a_side_file(name)]
    if not models:
        return None
    if quant is None:
        return _first_match(models, _PREFERRED_QUANTS) or models[0]
    if chosen := _first_match(models, [quant]):
        return chosen
    raise InputError(f"{repository} has no {quant} file. Choose from: {', '.join(models)}.")


def choose_projector(files: Sequence[str], model: str = "") -> str | None:
    projectors = [name for name in _ggufs(files) if _is_projector(name)]
    projectors = _nearest(projectors, model) or projectors
    return _first_match(projectors, _PREFERRED_PROJECTORS) or next(iter(projectors), None)


def choose_head(
    files: Sequence[str], spec_types: Sequence[str], model: str, quant: str | None
) -> str | None:
    """Return the draft head for one of these types whose quantization is nearest the model's."""
    quant = quant or quant_of(model)
    for word in (word for kind, word in _HEADS.items() if kind in spec_types):
        heads = [name for name in _ggufs(files) if word in PurePosixPath(name).name]
        if heads := _nearest(heads, model):
            closest = min(heads, key=lambda name: abs(_bits(quant_of(name)) - _bits(quant)))
            return _first_match(heads, [quant] if quant else []) or closest
    return None


def choose_draft(
    files: Sequence[str], repository: str, quant: str | None, spec_types: Sequence[str]
) -> str | None:
    """Return a draft repository's head, or else its model. Without a type, any head counts."""
    model = _first_match(_ggufs(files), [quant] if quant else _PREFERRED_QUANTS) or ""
    head = choose_head(files, spec_types or list(_HEADS), model, quant)
    return head or choose_gguf(files, repository, quant)


def require_no_head(repository: str, spec_types: Sequence[str]) -> None:
    """Raise if one of these types needs a draft head. An MTP head may be part of the model."""
    for kind, word in _HEADS.items():
        if kind in spec_types and kind is not SpecType.DRAFT_MTP:
            text = f"--spec-type {kind} needs a draft head, and {repository} has no {word} file."
            raise InputError(Fault(f"{text} Name one with --spec-draft-model.", "spec_type"))


def converter_inputs(files: Sequence[str]) -> list[str]:
    """Return the files to convert from, which are none unless there are safetensors."""
    inputs = [
        name
        for name in files
        # Embedding models keep their pooling and dense layers in numbered folders.
        if name.endswith(_CONVERTER_INPUTS) and re.fullmatch(r"(\d+_\w+/)?[^/]+", name)
    ]
    return inputs if any(name.endswith(".safetensors") for name in inputs) else []


def _ggufs(files: Sequence[str]) -> list[str]:
    """Sort the GGUF files. A split one is represented by its first shard."""
    return sorted(name for name in files if name.endswith(".gguf") and name == shard_names(name)[0])


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def _nearest(names: Sequence[str], model: str) -> list[str]:
    """Keep the files in the model's folder, or else in the closest folder above it."""
    for folder in PurePosixPath(model or "model").parents:
        if found := [name for name in names if PurePosixPath(name).parent == folder]:
            return found
    return []


def _bits(quant: str | None) -> int:
    digits = re.search(r"\d+", quant or "")
    return int(digits[0]) if digits else 0


def _first_match(names: Sequence[str], quants: Sequence[str]) -> str | None:
    for quant in quants:
        # Whole words only: F16 is not BF16, and Q4_K is not Q4_K_M.
        pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[-./]", re.IGNORECASE)
        if matches := [name for name in names if pattern.search(name)]:
            return min(matches, key=len)
    return None
