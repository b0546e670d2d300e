"""What a worker counts for in the budget."""

from collections import Counter

from llamasup.binary.devices import is_metal
from llamasup.options.settings import HOST
from llamasup.placement import Placement
from llamasup.plan.kinds import Kind, kind_of
from llamasup.plan.worker_spec import WorkerSpec

# Bytes, by HOST or a GPU's label. Adding and comparing them is all that a budget does.
Memory = Counter[str]

DEFAULT_CACHE_RAM = 8 << 30  # llama-server's own, for each process
RPC_PREFIX = "the RPC worker "
RPC_DEVICE_PREFIX = "the RPC device "


def needs_of(spec: WorkerSpec, placement: Placement) -> Memory:
    needs = Memory(rpc_places(spec)) + Memory({HOST: asked_cache(spec)})
    for label, size in placement.memory.items():
        needs[memory_name(spec, label)] += size
        if is_in_host_memory(spec, label):
            needs[HOST] += size
    return needs


def is_in_host_memory(spec: WorkerSpec, label: str) -> bool:
    """Apple's GPUs and integrated ones use the host's memory, up to a limit of their own."""
    shared = (gpu.label for gpu in spec.offload.gpus if gpu.uses_host_memory)
    return is_metal(label) or label in shared


def memory_name(spec: WorkerSpec, label: str) -> str:
    """Name a device in the budget. Every worker's first RPC device is its RPC0."""
    if label.startswith("RPC"):
        return f"{RPC_DEVICE_PREFIX}{label} of {','.join(spec.options.rpc or ())}"
    return label


def label_of(name: str) -> str:
    """Undo `memory_name`."""
    return name.removeprefix(RPC_DEVICE_PREFIX).partition(" ")[0]


def rpc_places(spec: WorkerSpec) -> list[str]:
    """An RPC worker has one client at a time, so it is budgeted as a memory of size 1."""
    return [RPC_PREFIX + one.replace("localhost:", "127.0.0.1:") for one in spec.options.rpc or ()]


def asked_cache(spec: WorkerSpec) -> int:
    """Return the user's own --cache-ram in bytes. -1 has no bound, and counts as the default."""
    asked = spec.options.cache_ram or 0
    return DEFAULT_CACHE_RAM if asked < 0 else asked << 20


def wants_a_cache_size(spec: WorkerSpec) -> bool:
    """Whether it keeps prompts in host memory, and the user has not said how many."""
    return "--cache-ram" in spec.binary.flags and spec.options.cache_ram is None


def keeps_prompts(spec: WorkerSpec) -> bool:
    return wants_a_cache_size(spec) and kind_of(spec.options) is Kind.CHAT
