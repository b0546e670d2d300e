"""The models on this machine: our store, and what other programs have downloaded.

Our store is the hub's cache and our own cache folder. There is no index to keep up to date, since
every call looks at the files.
"""

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from huggingface_hub import constants

from llamasup.errors import InputError
from llamasup.models import lm_studio, ollama
from llamasup.models.convert import cached_conversions
from llamasup.models.download import is_downloaded
from llamasup.models.folder import gguf_files, models_in, repository_files, repository_models
from llamasup.models.found import FoundModel
from llamasup.models.gguf import read_header
from llamasup.options.readers import HUB_PREFIX
from llamasup.system.files import stamp
from llamasup.system.folders import cache_folder


@dataclass(frozen=True)
class Source:
    label: str
    prefix: str  # of its models' names
    models: Callable[[], Iterable[FoundModel]]
    files: Callable[[], Iterable[Path]]  # which change whenever its models do
    is_ours: bool = False


def stored_models() -> list[tuple[Source, FoundModel]]:
    return [(source, model) for source in SOURCES for model in source.models()]


def find(name: str, sources: Sequence[Source] = ()) -> tuple[Source, FoundModel] | None:
    """Look a model up by its name or an alias, in any letter case."""
    by_prefix = [one for one in SOURCES if one.prefix and name.startswith(one.prefix)]
    for source in sources or by_prefix or (OLLAMA, HUB, CONVERTED):
        for model in source.models():
            if name.lower() in map(str.lower, (model.name, *model.aliases)):
                return source, model
    return None


def require(name: str) -> tuple[Source, FoundModel]:
    if found := find(name):
        return found
    names = [model.name for _, model in stored_models()]
    similar = [one for one in names if name in one] or difflib.get_close_matches(name, names)
    guess = f"Did you mean {' or '.join(similar[:3])}? " if similar else ""
    raise InputError(
        f"The model {name} does not exist on this machine. {guess}`llamasup list` shows those "
        "that do, and `llamasup pull hf:OWNER/REPO[:QUANT]` gets one from the hub."
    )


def unfinished_downloads() -> dict[Path, Path]:
    """Map the parts of our own downloads to their locks, which are open while one goes on."""
    parts = {}
    for folder in _repositories():
        for part in sorted(folder.glob("blobs/*.llamasup.incomplete")):
            etag = part.name.removesuffix(".llamasup.incomplete")
            parts[part] = folder.parent / ".locks" / folder.name / f"{etag}.lock"
    from_urls = sorted(filter(is_downloaded, cache_folder().glob("downloads/*/*.partial")))
    return parts | {part: part.parent.with_suffix(".lock") for part in from_urls}


def version() -> object:
    """Return a value that differs once a model has come, gone or changed. It reads no header."""
    return {path: stamp(path) for source in SOURCES for path in source.files()}


def _repositories() -> list[Path]:
    return sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))


def _hub_models() -> Iterator[FoundModel]:
    for folder in _repositories():
        yield from map(_with_hub_names, repository_models(folder))


def _conversions() -> Iterator[FoundModel]:
    latest = {(one.repository, one.quant): one for one in reversed(cached_conversions())}
    for one in sorted(latest.values(), key=lambda one: one.model):
        name = f"{one.repository}:{one.quant}" if one.quant else one.repository
        text = f"Its conversion lacks a part of the model. Run `llamasup pull {HUB_PREFIX}{name}`."
        model = FoundModel(name, one.model, projector=one.projector)
        try:
            # Without its projector a model still takes text, but a classifier scores wrongly.
            is_classifier = read_header(one.model).has_classifier
            if one.is_outdated and is_classifier:
                model = dataclasses.replace(model, fault=text)
            elif one.is_outdated:
                model = dataclasses.replace(model, warnings=(text,))
        except InputError as error:
            model = dataclasses.replace(model, fault=str(error))
        yield _with_hub_names(model)


def _with_hub_names(model: FoundModel) -> FoundModel:
    """The first alias is the name that clients see, as under `run`."""
    shorter = (prefix + alias for alias in model.aliases for prefix in ("", HUB_PREFIX))
    aliases = (model.name, f"hf.co/{model.name}", *shorter)
    return dataclasses.replace(model, name=HUB_PREFIX + model.name, aliases=aliases)


def _llama_cpp_folder() -> Path:
    """Older builds keep all their downloads here. Newer ones share the hub's cache by default."""
    return Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp"))


def _folder_source(
    label: str, prefix: str, folder: Callable[[], Path], *, is_ours: bool = False
) -> Source:
    def models() -> Iterator[FoundModel]:
        root, hub = folder().absolute(), Path(constants.HF_HUB_CACHE).resolve()
        for model in models_in(root):
            if not model.path.parent.resolve().is_relative_to(hub):  # or it would be listed twice
                yield dataclasses.replace(model, name=prefix + model.name, aliases=())

    return Source(label, prefix, models, lambda: gguf_files(folder()), is_ours)


HUB = Source(
    "hub",
    HUB_PREFIX,
    _hub_models,
    lambda: (path for folder in _repositories() for path in repository_files(folder)),
    is_ours=True,
)
CONVERTED = Source(
    "converted",
    HUB_PREFIX,
    _conversions,
    lambda: (path for one in cached_conversions() for path in one.files),
    is_ours=True,
)
OLLAMA = Source("Ollama", "", ollama.models, ollama.manifests)
SOURCES = (
    HUB,
    CONVERTED,
    _folder_source("URL", "url:", lambda: cache_folder() / "downloads", is_ours=True),
    OLLAMA,
    _folder_source("LM Studio", "lmstudio:", lm_studio.models_folder),
    _folder_source("llama.cpp", "llama.cpp:", _llama_cpp_folder),
)
