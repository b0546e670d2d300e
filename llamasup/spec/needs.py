"""How much of each memory a worker needs: by estimate, and then by its own report."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from llamasup.models.memory import UBATCH
from llamasup.models.summary import summarize
from llamasup.options.model import Options
from llamasup.options.settings import HOST
from llamasup.spec.kinds import Kind, kind_of
from llamasup.spec.worker import WorkerSpec

# Bytes, by HOST or a GPU's name. Adding and comparing them is all that a budget does.
Memory = Counter[str]

DEFAULT_CACHE_RAM = 8 << 30  # llama-server's own, for each process
# What the server's report leaves out: the program itself, and its tokenizer.
PROCESS_BYTES = 24 << 20
BYTES_PER_WORD = 350
RPC_PREFIX = "the RPC worker "
GPU_CHOICE = "CUDA_VISIBLE_DEVICES"
_VISIBLE_DEVICES = {
    "CUDA": GPU_CHOICE,
    "ROCm": "HIP_VISIBLE_DEVICES",
    "Vulkan": "GGML_VK_VISIBLE_DEVICES",
}


def buffer_bytes(options: Options) -> int:
    """An estimate of the weights, KV caches and compute buffers, wherever they will lie."""
    kinds = options.cache_type_k or "f16", options.cache_type_v or "f16"
    total = 0
    for model in (options.model, options.spec_draft_model):
        if isinstance(model, Path):
            summary = summarize(model, options.ctx_size or 0, *kinds, options.ubatch_size or UBATCH)
            total += summary.memory.total if summary.memory else summary.size
    return total


def estimated_needs(spec: WorkerSpec) -> Memory:
    options, total = spec.options, buffer_bytes(spec.options)
    if options.rpc and options.n_gpu_layers != 0:  # a guess: each device takes as much
        local = len(spec.placement.gpus)
        total = total * local // (local + len(options.rpc))
    on_gpus = round(total * _share_on_gpus(spec))
    gpus = spec.placement.gpus
    # llama-server splits a model in proportion to the free memory, unless it is told otherwise.
    shares = list(options.tensor_split or [max(gpu.free, 1) for gpu in gpus])[: len(gpus)]
    by_device = {
        gpu.name: round(on_gpus * share / (sum(shares) or 1))
        for gpu, share in zip(gpus, shares, strict=False)
    }
    return reported_needs(spec, {HOST: total - on_gpus, **by_device})


def reported_needs(spec: WorkerSpec, by_device: Mapping[str, int]) -> Memory:
    """From the sizes of the model's buffers, by the worker's own name for each device."""
    needs = Memory({HOST: _overhead(spec)}) + Memory(rpc_places(spec))
    for device, size in by_device.items():
        if not device.startswith("RPC"):  # another machine's
            needs[memory_name(spec, device)] += size
    if spec.options.mmproj:
        on_gpu = spec.placement.gpus and spec.options.mmproj_offload is not False
        where = memory_name(spec, spec.placement.gpus[0].name) if on_gpu else HOST
        needs[where] += spec.options.mmproj.stat().st_size if spec.options.mmproj.exists() else 0
    return +needs


def rpc_places(spec: WorkerSpec) -> list[str]:
    """An RPC worker has one client at a time, so it is budgeted as a memory of size 1."""
    return [RPC_PREFIX + one.replace("localhost:", "127.0.0.1:") for one in spec.options.rpc or ()]


def wants_a_cache_size(spec: WorkerSpec) -> bool:
    """Whether it keeps prompts in host memory, and the user has not said how many."""
    return "--cache-ram" in spec.binary.flags and spec.options.cache_ram is None


def keeps_prompts(spec: WorkerSpec) -> bool:
    return wants_a_cache_size(spec) and kind_of(spec.options) is Kind.CHAT


def memory_name(spec: WorkerSpec, device: str) -> str:
    """The same name for one GPU in every worker, whichever GPUs each is shown."""
    backend = device.rstrip("0123456789")
    if backend in (HOST, "MTL", "Metal"):  # Apple's GPUs use the host's memory
        return HOST
    visible = spec.environment.get(_VISIBLE_DEVICES.get(backend, ""))
    index = int(device.removeprefix(backend) or 0)
    if visible and index < len(visible.split(",")):
        return backend + visible.split(",")[index].strip()
    return device


def _overhead(spec: WorkerSpec) -> int:
    words = spec.header.lengths.get("tokenizer.ggml.tokens", 0)
    asked = spec.options.cache_ram or 0  # in MiB; -1 has no bound, and counts as the default
    return (
        PROCESS_BYTES + words * BYTES_PER_WORD + (DEFAULT_CACHE_RAM if asked < 0 else asked << 20)
    )


def _share_on_gpus(spec: WorkerSpec) -> float:
    layers = spec.options.n_gpu_layers
    if not spec.placement.gpus:
        return 0
    if isinstance(layers, int) and layers >= 0:
        return min(1, layers / ((spec.header.count(".block_count") or 0) + 1))
    return 1
