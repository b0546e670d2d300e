"""Deleting models from our store."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from llamasup.errors import InputError
from llamasup.models import hub_cache, store
from llamasup.models.convert import cached_conversions
from llamasup.models.found import FoundModel
from llamasup.models.names import served_name
from llamasup.models.selection import converter_inputs, is_side_file
from llamasup.models.shards import shard_names
from llamasup.system.claims import files_in_use


@dataclass(frozen=True)
class Removal:
    """The files of some models. `shared` are those in the hub's cache, which others use too."""

    own: list[Path]
    shared: list[Path]
    repositories: set[str]

    @property
    def files(self) -> list[Path]:
        return [*self.own, *self.shared]

    def require_unused(self) -> None:
        used = files_in_use()
        users = {used[real]: path for path in self.files if (real := path.resolve()) in used}
        advice = "Stop that, or under `serve --all` unload the model. Nothing was deleted."
        if users:
            raise InputError(*(f"{users[one]} is in use by {one}. {advice}" for one in users))

    def carry_out(self) -> int:
        """Return the number of bytes that were freed."""
        self.require_unused()  # again, as the user may have taken long to answer
        freed = self._delete_shared() if self.shared else 0
        for path in self.own:
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
            path.unlink(missing_ok=True)
        return freed

    def _delete_shared(self) -> int:
        # The library takes a repository with a dangling link for damaged, and would not touch it.
        for snapshot in (one for name in self.repositories for one in hub_cache.snapshots(name)):
            for path in [path for path in snapshot.rglob("*") if not path.exists()]:
                path.unlink()
        cache = huggingface_hub.scan_cache_dir()
        revisions = (revision for repository in cache.repos for revision in repository.revisions)
        known = {file.file_path: file for revision in revisions for file in revision.files}
        wanted = [path.parent.resolve() / path.name for path in self.shared if path.exists()]
        if unknown := [path for path in wanted if path not in known]:
            raise InputError(
                f"{unknown[0]} is in a damaged part of the hub's cache, so nothing was deleted. "
                "Pull the model again, or delete its repository's folder yourself."
            )
        strategy = cache.delete_files(*(known[path] for path in wanted))
        strategy.execute()
        for folder in map(hub_cache.repository_folder, self.repositories):
            if not any(
                path.is_file()
                for name in ("blobs", "snapshots")
                for path in (folder / name).rglob("*")
            ):
                shutil.rmtree(folder, ignore_errors=True)
        return strategy.expected_freed_size


def plan_removal(names: Sequence[str]) -> Removal:
    """Collect every revision of these models, and the files that no other model needs."""
    found = list(map(store.require, names))
    if foreign := [(source, model) for source, model in found if not source.is_ours]:
        raise InputError(
            *(
                f"{model.name} belongs to {source.label}, whose files llamasup only reads. "
                + (
                    f"Use `ollama rm {model.name}`."
                    if source is store.OLLAMA
                    else f"It is {model.path}."
                )
                for source, model in foreign
            )
        )
    own: list[Path] = []
    shared: list[Path] = []
    by_repository: dict[str, list[tuple[store.Source, FoundModel]]] = {}
    for source, model in found:
        if source in (store.HUB, store.CONVERTED):
            by_repository.setdefault(_repository(model), []).append((source, model))
        else:
            own += model.files
    for repository, models in by_repository.items():
        if ggufs := [model for source, model in models if source is store.HUB]:
            shared += _gguf_files(repository, ggufs)
        if converted := {model.name for source, model in models if source is store.CONVERTED}:
            conversions = [one for one in cached_conversions() if one.repository == repository]
            quants = {name.split(":")[2] if name.count(":") > 1 else None for name in converted}
            going = [one for one in conversions if one.quant in quants]
            own += (path for one in going for path in one.files)
            shared += _safetensors_files(repository) if going == conversions else ()
    return Removal([*dict.fromkeys(own)], [*dict.fromkeys(shared)], set(by_repository))


def _repository(model: FoundModel) -> str:
    return served_name(model).partition(":")[0]


def _gguf_files(repository: str, models: Sequence[FoundModel]) -> list[Path]:
    """The side files go with the repository's last model."""
    snapshots = hub_cache.snapshots(repository)
    files = {path: path.relative_to(one) for one in snapshots for path in one.rglob("*.gguf")}
    shards = (one.path.with_name(name) for one in models for name in shard_names(one.path.name))
    going = {files[path] for path in shards if path in files}
    is_last = all(place in going or is_side_file(place.name) for place in files.values())
    return sorted(path for path, place in files.items() if is_last or place in going)


def _safetensors_files(repository: str) -> list[Path]:
    snapshots = hub_cache.snapshots(repository)
    return sorted(
        one / name for one in snapshots for name in converter_inputs(hub_cache.files_in(one))
    )
