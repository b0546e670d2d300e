"""Replacing the name of a model on this machine with its files. An existing path always wins."""

import os
from pathlib import Path
from typing import Any

from llamasup.errors import Fault, InputError
from llamasup.models.found import FoundModel
from llamasup.options.model import Options
from llamasup.options.model_word import Word, classify, hub_spelling
from llamasup.options.readers import HUB_PREFIX

MODEL_FIELDS = ("model", "spec_draft_model")


def with_stored_models(options: Options) -> tuple[Options, list[Fault], FoundModel | None]:
    """Return the options with files for names, the faults of other names, and the main model."""
    changes: dict[str, Any] = {}
    faults: list[Fault] = []
    main = None
    for field in MODEL_FIELDS:
        if not isinstance(path := getattr(options, field), Path):
            continue
        try:
            model = look_up(path)
        except InputError as error:
            changes[field] = None
            faults.append(Fault(str(error), field))
            continue
        if isinstance(model, FoundModel):
            changes |= _options_for(model, options) if field == "model" else {field: model.path}
            main = model if field == "model" else main
        elif model:
            changes[field] = model
    return options.replace(**changes) if changes else options, faults, main


def look_up(path: Path) -> FoundModel | str | None:
    """Return the model or the hub name that this stands for, or None if it is just a path."""
    word = classify(path)
    if word is Word.GGUF or path.is_absolute() or os.path.lexists(path):
        return None
    from llamasup.models import store  # slow to import, and most launches do without

    name = str(path)
    on_the_hub = hub_spelling(name)
    found = store.find(name, [store.OLLAMA] if on_the_hub else ())
    if not (found or on_the_hub) and (word is Word.NAME or len(path.parts) == 1):
        found = store.require(name)
    if found and found[1].fault:
        raise InputError(f"{name} cannot be used. {found[1].fault}")
    return found[1] if found else on_the_hub


def served_name(model: FoundModel) -> str:
    """Return the name that clients see."""
    return model.name.removeprefix(HUB_PREFIX)


def _options_for(model: FoundModel, options: Options) -> dict[str, Any]:
    wants_projector = options.mmproj_auto is not False and not options.mmproj_url
    return {
        "model": model.path,
        "alias": options.alias or [served_name(model)],
        "mmproj": options.mmproj or (model.projector if wants_projector else None),
        "lora": (*model.adapters, *(options.lora or ())) or None,
    }
