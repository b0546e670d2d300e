"""What shapes a prompt cache.

llama-server restores a cache that was made with other weights, and then answers wrongly. So its
files lie in a folder that is named after the format and all that shaped them.
"""

import dataclasses
import hashlib
import json
import re
from pathlib import Path

from llamasup.binary.manifest import Manifest, read_manifest
from llamasup.binary.pin import load_pin
from llamasup.models.gguf import file_version
from llamasup.models.shards import shard_paths
from llamasup.options import roles
from llamasup.options.generated import PINNED
from llamasup.options.model import given, paths_in
from llamasup.plan.memory.layout import Layout
from llamasup.plan.worker_spec import WorkerSpec, files_in_use

# These are known not to shape the cache. Any other option does, until someone shows otherwise.
# Format 1's list must never change, or its files would no longer be found.
_HARMLESS_IN_1 = roles.OURS | {
    *("alias", "tags", "metrics", "props", "slots", "timeout", "threads_http", "log_colors"),
    *("threads", "threads_batch", "cache_ram", "sleep_idle_seconds", "slot_save_path"),
    *("n_predict", "seed", "samplers", "temp", "top_k", "top_p", "min_p", "repeat_penalty"),
}
# A template changes only the tokens, and those are compared.
_SAMPLING_AND_TEMPLATES = re.compile(
    "dry_|xtc_|mirostat|dynatemp_|adaptive_|reasoning|chat_template|jinja|sse_ping_interval"
    "|logit_bias"
)
_HARMLESS_IN_2 = _HARMLESS_IN_1.union(
    roles.SAMPLING, ("batch_size", "ubatch_size"), filter(_SAMPLING_AND_TEMPLATES.match, PINNED)
)


def slot_folder_prefix(spec: WorkerSpec) -> str:
    return f"v1-{digest([1, *_identity(spec, _HARMLESS_IN_1, spec.binary.path)], 32)}"


def store_folder_name(layout: Layout) -> str:
    """Builds of ours share a name if they have one commit and backend, so it outlasts an upgrade.

    A patch that changes what a saved state means must therefore raise the format.
    """
    binary = layout.spec.binary
    return _store_name(layout, _build(binary.manifest) if binary.manifest else binary.path)


def former_folder_names(layout: Layout) -> list[str]:
    """List the names that earlier releases gave that folder: one for each binary's file."""
    binary = layout.spec.binary
    if binary.manifest is None:
        return []
    built = load_pin().folder.parent.glob(f"*/*/{binary.path.name}")
    return [
        _store_name(layout, path)
        for path in {path.resolve() for path in (binary.path, *built)}
        if (manifest := read_manifest(path)) and _build(manifest) == _build(binary.manifest)
    ]


def _build(manifest: Manifest) -> str:
    return f"{manifest.commit} {manifest.backend}"


def _store_name(layout: Layout, server: Path | str) -> str:
    spec = layout.spec
    context = layout.placement.context if _depends_on_its_context(spec) else None
    return f"v2-{digest([2, *_identity(spec, _HARMLESS_IN_2, server), context], 32)}"


def digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:length]


def _identity(spec: WorkerSpec, harmless: frozenset[str], server: Path | str) -> list[object]:
    """`server` is a binary, which counts with its libraries, or the name of a build."""
    options = {name: value for name, value in given(spec.options).items() if name not in harmless}
    if not _depends_on_its_context(spec):
        options.pop("ctx_size", None)
    files: list[object]
    if isinstance(server, Path):
        binary = dataclasses.replace(spec.binary, path=server)
        files = [*map(file_version, files_in_use(binary, spec.model, options))]
    else:
        inputs = [*shard_paths(spec.model), *paths_in(tuple(options.values()))]
        files = [server, *map(file_version, inputs)]
    return [
        options,
        sorted(pair for pair in spec.environment.items() if re.match("LLAMA_|GGML_", pair[0])),
        [gpu.description for gpu in spec.offload.gpus],
        files,
    ]


def _depends_on_its_context(spec: WorkerSpec) -> bool:
    """Whether the model chooses its RoPE factors by the size of its context."""
    return bool(spec.header.count(".rope.scaling.original_context_length"))
