"""Deciding which of the projectors in a folder belongs to which model.

A projector's header does not name its model, so this goes by place, width and name.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath

from llamasup.models.gguf import Header
from llamasup.models.selection import choose_projector, quant_of

Headers = Mapping[PurePath, Header]

_FILLER_WORDS = frozenset({"mmproj", "model", "i1", "imat", "imatrix", ""})


def pair_projectors(models: Headers, projectors: Headers) -> dict[PurePath, PurePath]:
    """Return each model's projector. Of several precisions, it gets the one that the hub would."""
    offers: dict[PurePath, list[str]] = {}
    for projector, header in projectors.items():
        near = {path: one for path, one in models.items() if is_near(path, projector)}
        for model in _owners(projector, header, near):
            offers.setdefault(model, []).append(str(projector))
    return {
        model: PurePath(choose_projector(names, str(model)) or names[0])
        for model, names in offers.items()
    }


def is_near(model: PurePath, projector: PurePath) -> bool:
    """Tell if they share a folder, or the model is in a quantization's folder below it."""
    is_in_a_quant = quant_of(f"{model.parent.name}/") is not None
    return projector.parent in model.parents[: 2 if is_in_a_quant else 1]


def _owners(projector: PurePath, header: Header, models: Headers) -> list[PurePath]:
    fitting = [path for path in models if _fits(header, models[path])]
    words, title = _family(projector), header.text("general.name")
    by_file_name = [path for path in fitting if words and words <= _family(path)]
    by_title = [path for path in fitting if title and title == models[path].text("general.name")]
    if named := list(dict.fromkeys([*by_file_name, *by_title])):
        return named
    # One that is named after some other model is only trusted where it has a single neighbour.
    rivals = models if words else fitting
    return fitting if len(set(map(_family, rivals))) == 1 else []


def _fits(projector: Header, model: Header) -> bool:
    """Which tensor gives the output's width differs by projector, so any side of one counts."""
    width = model.count(".embedding_length")
    stated = (projector.count(f"clip.{kind}.projection_dim") for kind in ("vision", "audio"))
    return width in projector.outer_dimensions or width in stated


def _family(path: PurePath) -> frozenset[str]:
    """Return the words of a file's name that all quantizations of a model have in common."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name.lower())
    if quant := quant_of(path.name):
        name = "".join(name.rsplit(quant.lower(), 1))
    return frozenset(re.split(r"[-_ ]|\.(?!\d)", name)) - _FILLER_WORDS
