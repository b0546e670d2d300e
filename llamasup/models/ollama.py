"""Reading Ollama's store: a manifest for each name, which lists blobs by their digests."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from llamasup.errors import InputError
from llamasup.models.found import FoundModel
from llamasup.models.modelfile import Modelfile, read_parameters
from llamasup.models.shards import read_parts
from llamasup.system.files import read_text

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of its installer's Linux service
_DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
_LAYER = "application/vnd.ollama.image."
_NOT_APPLIED = {"messages": "messages", "draft": "draft model"}

Decoded = TypeVar("Decoded")
Digest = Annotated[str, msgspec.Meta(pattern="^sha256[:-][0-9a-fA-F]{64}$")]


class _Layer(msgspec.Struct, rename="camel"):
    digest: Digest
    media_type: str = ""
    format: str = ""  # This and the runner describe the entries of a manifest list.
    runner: str = ""


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    manifests: list[_Layer] | None = None  # one for each of Ollama's engines


def models() -> list[FoundModel]:
    """Name the models as `ollama list` does, but leave out those without a GGUF file."""
    found: dict[str, FoundModel] = {}
    for path in manifests():
        if (name := _name(path)) not in found and (model := _model(name, path)):
            found[name] = model
    return list(found.values())


def manifests() -> Iterator[Path]:
    """Yield each STORE/LAYOUT/HOST/NAMESPACE/MODEL/TAG."""
    named = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    for store in [Path(named)] if named else [Path.home() / ".ollama/models", SERVICE_STORE]:
        for layout in ("manifests-v2", "manifests"):
            with contextlib.suppress(OSError):  # The service's store may be closed to us.
                yield from sorted((store / layout).absolute().glob("[!.]*/[!.]*/[!.]*/[!.]*"))


def _name(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    if host not in _DEFAULT_HOSTS:
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"


def _model(name: str, manifest: Path) -> FoundModel | None:
    aliases = (name.removesuffix(":latest"),) if name.endswith(":latest") else ()
    model = FoundModel(name, manifest, aliases)
    try:
        layers = _layers(manifest, blobs=manifest.parents[4] / "blobs")
        if "model" not in layers:
            return None
        model = dataclasses.replace(
            model,
            path=layers["model"][0],
            projector=next(iter(layers.get("projector", ())), None),
            adapters=tuple(layers.get("adapter", ())),
        )
        for path in model.files:
            read_parts(path)
        return _with_its_modelfile(model, layers)
    except InputError as error:
        return dataclasses.replace(model, fault=str(error))


def _layers(path: Path, blobs: Path) -> dict[str, list[Path]]:
    """Return the blobs of a model, by the kind of each layer."""

    def blob(layer: _Layer) -> Path:
        return blobs / layer.digest.replace(":", "-")

    manifest = _decode(path, _Manifest)
    choices = [one for one in manifest.manifests or () if one.format == "gguf"]
    if pulled := [one for one in choices if blob(one).exists()]:
        manifest = _decode(blob(min(pulled, key=lambda one: one.runner != "llamacpp")), _Manifest)
    layers: dict[str, list[Path]] = {}
    for layer in manifest.layers or ():
        layers.setdefault(layer.media_type.removeprefix(_LAYER), []).append(blob(layer))
    return layers


def _with_its_modelfile(model: FoundModel, layers: dict[str, list[Path]]) -> FoundModel:
    """Add what Ollama applies besides the weights, and a warning of what we do not."""
    header = read_parts(model.path)[model.path]
    template = header.text("tokenizer.chat_template") or ""
    parameters: dict[str, Any] = {}
    for path in layers.get("params", ()):
        parameters |= _decode(path, dict)
    sampling, unused = read_parameters(parameters, template)
    system = read_text(layers["system"][-1]) if "system" in layers else None
    lost = [*(noun for kind, noun in _NOT_APPLIED.items() if kind in layers), *unused]
    warning = f"Of its Modelfile, these are not applied: {', '.join(lost)}. Use options."
    is_the_only = "template" in layers and not (template or header.count(".pooling_type"))
    modelfile = Modelfile(system, sampling, is_the_only)
    return dataclasses.replace(
        model,
        modelfile=None if modelfile == Modelfile() else modelfile,
        warnings=(warning,) if lost else (),
    )


def _decode(path: Path, kind: type[Decoded]) -> Decoded:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}. Pull it again with Ollama.") from None
