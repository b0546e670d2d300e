"""The config that a folder of GGUF files stands for, or all the models on this machine."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamasup.errors import InputError
from llamasup.models.folder import models_in
from llamasup.models.found import FoundModel
from llamasup.models.names import served_name
from llamasup.plan.config.document import Discovery, Document


def folder_document(folder: Path) -> Document:
    models = models_in(folder)
    if not models:
        raise InputError(f"{folder} holds no GGUF model. Name another folder, or a llamasup.toml.")
    return _document(models, folder.absolute())


def store_document() -> Document:
    from llamasup.models import store  # slow to import, and most launches do without

    version = store.version()  # It comes first, so that no change during the reading is missed.
    models = [model for _, model in store.stored_models()]
    names = {model.name for model in models}
    for index, model in enumerate(models):
        if (name := served_name(model)) not in names:
            names.add(name)
            models[index] = dataclasses.replace(
                model, name=name, aliases=(model.name, *model.aliases)
            )
    return _document(models, Path.cwd(), version)


def _document(models: Sequence[FoundModel], folder: Path, version: object = None) -> Document:
    tables: dict[str, dict[str, Any]] = {}
    taken = {model.name for model in models}
    for model in models:
        if not model.fault and model.name not in tables:
            aliases = [alias for alias in model.aliases if alias not in taken]
            taken.update(aliases)
            table = {"mmproj": model.projector, "lora": model.adapters, "aliases": aliases}
            tables[model.name] = {"model": model.path} | {
                key: one for key, one in table.items() if one
            }
    discovery = Discovery(
        faults={one.name: one.fault for one in models if one.fault and one.name not in tables},
        warnings={model.name: model.warnings for model in models},
        store_version=version,
    )
    return Document({"models": tables}, folder, discovery=discovery)
