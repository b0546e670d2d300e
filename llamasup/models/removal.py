"""Deleting models from our store."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from llamasup.errors import InputError
from llamasup.models import hub_cache, store
from llamasup.models.convert import cached_conversions
from llamasup.models.download import is_downloaded
from llamasup.models.folder import repository_files, repository_models
from llamasup.models.found import FoundModel
from llamasup.models.names import served_name
from llamasup.models.selection import converter_inputs
from llamasup.models.shards import shard_paths
from llamasup.options.readers import HUB_PREFIX
from llamasup.system.claims import files_in_use


@dataclass(frozen=True)
class Removal:
    """The files of some models."""

    own: list[Path]  # in our own cache folder
    shared: list[Path]  # in the hub's cache, which others use too; each goes with its blob
    links: list[Path]  # These lead elsewhere or nowhere, and what they lead to stays.
    repositories: set[str]

    @property
    def files(self) -> list[Path]:
        return [*self.own, *self.shared]

    def require_unused(self) -> None:
        used = files_in_use()
        users = {used[real]: path for path in self.files if (real := path.resolve()) in used}
        users |= {used[link]: link for link in self.links if link in used}
        advice = "Stop that, or under `serve --all` unload the model. Nothing was deleted."
        if users:
            raise InputError(*(f"{users[one]} is in use by {one}. {advice}" for one in users))

    def carry_out(self) -> int:
        """Return the number of bytes that were freed."""
        self.require_unused()  # again, as the user may have taken long to answer
        for link in self.links:  # They go first, as the library would delete what they lead to.
            link.unlink(missing_ok=True)
        freed = self._delete_shared() if self.shared else 0
        for path in self.own:
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
            path.unlink(missing_ok=True)
        for repository in self.repositories:
            _remove_if_empty(hub_cache.repository_folder(repository))
        return freed

    def _delete_shared(self) -> int:
        cache = huggingface_hub.scan_cache_dir()
        revisions = (revision for repository in cache.repos for revision in repository.revisions)
        known = {file.file_path: file for revision in revisions for file in revision.files}
        wanted = [path.parent.resolve() / path.name for path in self.shared if path.exists()]
        if unknown := [path for path in wanted if path not in known]:
            raise InputError(
                f"{unknown[0]} is in a damaged part of the hub's cache, so no file was deleted. "
                "Pull the model again, or delete its repository's folder yourself."
            )
        strategy = cache.delete_files(*(known[path] for path in wanted))
        strategy.execute()
        return strategy.expected_freed_size


def plan_removal(names: Sequence[str]) -> Removal:
    """Collect every revision of these models, and the files that no other model needs."""
    bare = {name: one for name in names if (one := _repository_without_a_model(name))}
    found = [store.require(name) for name in names if name not in bare]
    if foreign := [(source, model) for source, model in found if not source.is_ours]:
        raise InputError(
            *(
                f"{model.name} belongs to {source.label}, whose files llamasup only reads. "
                + (
                    f"Use `ollama rm {model.name}` while Ollama's own server runs."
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
        elif strangers := [path for path in model.files if not is_downloaded(path)]:
            raise InputError(f"llamasup did not download {strangers[0]}. Delete it yourself.")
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
    for repository in bare.values():
        if not (files := _gguf_files(repository, []) + _safetensors_files(repository)):
            raise InputError(f"{repository} has no weights that llamasup downloads, so it stays.")
        shared += files
    repositories = {*by_repository, *bare.values()}
    shared += [link for one in repositories for link in _dangling_links(one)] if shared else ()
    for path in shared:
        _require_no_linked_folder(path)
    links = {one: None for one in (*own, *shared) if one.is_symlink() and not _leads_to_a_blob(one)}

    def plain(paths: list[Path]) -> list[Path]:
        return [one for one in dict.fromkeys(paths) if one not in links and one.exists()]

    return Removal(plain(own), plain(shared), list(links), repositories)


def _require_no_linked_folder(path: Path) -> None:
    """A snapshot, or a folder in it, may be a link to the folder of another program."""
    repository = next(one for one in path.parents if one.name.startswith("models--"))
    if not path.parent.resolve().is_relative_to(repository.resolve()):
        raise InputError(
            f"{path} lies in {path.parent.resolve()}, outside the hub's cache, so nothing was "
            "deleted. Remove the link to that folder yourself."
        )


def _leads_to_a_blob(link: Path) -> bool:
    """Tell if it is an entry of a snapshot as the hub's library makes one."""
    blobs = Path(os.path.normpath(link.parent / link.readlink())).parent
    return (
        blobs.name == "blobs" and link.is_relative_to(blobs.parent / "snapshots") and link.exists()
    )


def _remove_if_empty(repository: Path) -> None:
    """Remove the folder if only the library's own records are left in it."""
    left = (path.relative_to(repository) for path in repository.rglob("*") if _holds_data(path))
    if all(path.parts[0] in ("refs", ".no_exist") for path in left):
        shutil.rmtree(repository, ignore_errors=True)


def _holds_data(path: Path) -> bool:
    return path.is_symlink() or not path.is_dir()


def _repository(model: FoundModel) -> str:
    return served_name(model).partition(":")[0]


def _repository_without_a_model(name: str) -> str | None:
    """A failed conversion leaves its safetensors, and a draft repository may have only a head."""
    repository = name.removeprefix(HUB_PREFIX)
    if name == repository or not hub_cache.snapshots(repository):
        return None
    listed = (model for source in (store.HUB, store.CONVERTED) for model in source.models())
    return None if repository in map(_repository, listed) else repository


def _gguf_files(repository: str, models: Sequence[FoundModel]) -> list[Path]:
    """The side files go with the repository's last model."""
    folder = hub_cache.repository_folder(repository)
    places = {path: path.relative_to(folder).parts[2:] for path in repository_files(folder)}
    going = {places[path] for model in models for path in shard_paths(model.path) if path in places}
    is_last = all(model.path in (one.path for one in models) for model in repository_models(folder))
    return sorted(path for path, place in places.items() if is_last or place in going)


def _dangling_links(repository: str) -> list[Path]:
    """The library takes a repository that has one for damaged, and would not touch it."""
    snapshots = hub_cache.snapshots(repository)
    return [path for one in snapshots for path in one.rglob("*") if not path.exists()]


def _safetensors_files(repository: str) -> list[Path]:
    snapshots = hub_cache.snapshots(repository)
    return sorted(
        one / name for one in snapshots for name in converter_inputs(hub_cache.files_in(one))
    )
