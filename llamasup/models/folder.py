"""Finding and naming the models in a folder, which may be or hold a Hugging Face cache."""

import contextlib
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath

from llamasup.errors import InputError
from llamasup.models.found import FoundModel
from llamasup.models.gguf import Header
from llamasup.models.projectors import is_near, pair_projectors
from llamasup.models.roles import gguf_role, is_a_model
from llamasup.models.selection import choose_gguf, is_side_file, quant_of
from llamasup.models.shards import read_parts, shard_paths
from llamasup.models.snapshots import snapshots_in

DEPTH = 4  # as in OWNER/REPO/QUANT/FILE
_REPOSITORY_PREFIX = "models--"


def models_in(folder: Path) -> list[FoundModel]:
    """Name each model after its file, or a cached repository's as OWNER/REPO:QUANT."""
    paths = list(_walk(folder, DEPTH))
    repositories = [path for path in paths if _is_a_repository(path)]
    files = _by_place(folder, (path for path in paths if path not in repositories))
    models = _read(files)
    # A file keeps its short name whatever lies at the lowest level.
    uses = Counter(_name(place.name) for place in models)
    upper_uses = Counter(_name(place.name) for place in models if len(place.parts) < DEPTH)
    named = []
    for place, model in models.items():
        short = _name(place.name)
        is_unique = (upper_uses if len(place.parts) < DEPTH else uses)[short] == 1
        named.append(dataclasses.replace(model, name=short) if is_unique else model)
    return [*named, *(model for one in repositories for model in repository_models(one))]


def repository_models(folder: Path) -> list[FoundModel]:
    """Name the models of one cached repository, each at its latest cached revision."""
    repository = folder.name.removeprefix(_REPOSITORY_PREFIX).replace("--", "/")
    files: dict[PurePath, Path] = {}
    for snapshot in snapshots_in(folder):
        for place, path in _by_place(snapshot, _walk(snapshot, DEPTH)).items():
            if place not in files or (not _is_whole(files[place]) and _is_whole(path)):
                files[place] = path
    models = {
        str(place): one
        for place, one in _read(files).items()
        # Only its name says what a file is if its header cannot be read.
        if not (one.fault and is_side_file(str(place)))
    }
    named = []
    for file, model in models.items():
        tags = filter(None, (quant_of(file), _name(PurePath(file).name)))
        tag = next((one for one in tags if _chosen(models, one) == file), model.name)
        aliases = (repository,) if _chosen(models, None) == file else ()
        named.append(dataclasses.replace(model, name=f"{repository}:{tag}", aliases=aliases))
    return named


def gguf_files(folder: Path) -> Iterator[Path]:
    """Yield every file that `models_in` would look at, without reading any."""
    for path in _walk(folder, DEPTH):
        if _is_a_repository(path):
            yield from repository_files(path)
        else:
            yield path


def repository_files(folder: Path) -> Iterator[Path]:
    for snapshot in snapshots_in(folder):
        yield from _walk(snapshot, DEPTH)


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """Yield GGUF files, dangling links included, and the folders of cached repositories."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not os.path.isdir(entry):  # noqa: PTH112  (it never raises, unlike the alternatives)
            if entry.name.lower().endswith(".gguf"):
                yield Path(entry)
        elif _is_a_repository(Path(entry)):
            yield Path(entry)
        elif depth > 1:
            yield from _walk(Path(entry), depth - 1)


def _is_a_repository(path: Path) -> bool:
    return path.name.startswith(_REPOSITORY_PREFIX) and os.access(path / "snapshots", os.F_OK)


def _by_place(folder: Path, paths: Iterable[Path]) -> dict[PurePath, Path]:
    """Key files by their relative paths, the upper ones first. A first shard stands for all."""
    firsts = (shard_paths(path)[0] for path in paths)
    files = sorted(firsts, key=lambda path: len(path.parts))
    return {path.relative_to(folder): path.absolute() for path in files}


def _read(files: Mapping[PurePath, Path]) -> dict[PurePath, FoundModel]:
    """Pick out the models, each named after its place and paired with its projector."""
    headers: dict[PurePath, Header] = {}
    faults: dict[PurePath, str] = {}
    for place, path in files.items():
        try:
            headers[place] = read_parts(path)[path]
        except InputError as error:
            faults[place] = str(error)
    models = {place: one for place, one in headers.items() if is_a_model(place.name, one)}
    projectors = {place: one for place, one in headers.items() if gguf_role(one) == "mmproj"}
    pairs = pair_projectors(models, projectors)
    # Each projector that no model gets has its reason, of which the models near it are told.
    unused = {place: faults.pop(place) for place in list(faults) if "mmproj" in place.name.lower()}
    for place in projectors.keys() - pairs.values():
        if not any(is_near(model, place) for model in pairs):
            unused[place] = f"{files[place]} does not clearly match it. If it does, set mmproj."

    def found(place: PurePath) -> FoundModel:
        model = FoundModel(_name(str(place)), files[place], fault=faults.get(place))
        if place in pairs:
            return dataclasses.replace(model, projector=files[pairs[place]])
        reasons = (text for projector, text in unused.items() if is_near(place, projector))
        return dataclasses.replace(
            model, warnings=tuple(f"It has no projector: {text}" for text in reasons)
        )

    return {place: found(place) for place in files if place in models or place in faults}


def _is_whole(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return bool(read_parts(path))
    return False


def _chosen(files: Iterable[str], quant: str | None) -> str | None:
    with contextlib.suppress(InputError):
        return choose_gguf(list(files), "", quant)
    return None


def _name(file: str) -> str:
    name = re.sub(r"(?i)(-00001-of-\d{5})?\.gguf$", "", file).strip() or file
    return "".join(one if one.isprintable() and one != "," else "_" for one in name)
