"""What shapes a prompt cache.

llama-server restores a cache that was made with other weights, and then answers wrongly. So its
files lie in a folder that is named after the format and all that shaped them.
"""

import hashlib
import json
import re

from llamasup.models.gguf import file_version
from llamasup.options import roles
from llamasup.options.generated import PINNED
from llamasup.options.model import given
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
    return f"v1-{digest([1, *_identity(spec, _HARMLESS_IN_1)], 32)}"


def store_folder_name(layout: Layout) -> str:
    spec = layout.spec
    context = layout.placement.context if _depends_on_its_context(spec) else None
    return f"v2-{digest([2, *_identity(spec, _HARMLESS_IN_2), context], 32)}"


def digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:length]


def _identity(spec: WorkerSpec, harmless: frozenset[str]) -> list[object]:
    options = {name: value for name, value in given(spec.options).items() if name not in harmless}
    if not _depends_on_its_context(spec):
        options.pop("ctx_size", None)
    return [
        options,
        sorted(pair for pair in spec.environment.items() if re.match("LLAMA_|GGML_", pair[0])),
        [gpu.description for gpu in spec.offload.gpus],
        [file_version(path) for path in files_in_use(spec.binary, spec.model, options)],
    ]


def _depends_on_its_context(spec: WorkerSpec) -> bool:
    """Whether the model chooses its RoPE factors by the size of its context."""
    return bool(spec.header.count(".rope.scaling.original_context_length"))
