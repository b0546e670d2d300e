"""Asking NVIDIA's driver about memory. That takes no process, and none of the GPU's memory."""

import functools
from collections.abc import Callable
from typing import Any


def free_memory(bus_id: str) -> int | None:
    """Return None if the driver cannot say, as under MIG or where memory is unified."""
    return _ask(bus_id, lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).free)


def process_memory(bus_id: str, pid: int) -> int | None:
    """Return None if the driver does not know this process by our id for it, as in a container."""

    def find(nvml: Any, gpu: Any) -> Any:
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return next((one.usedGpuMemory for one in processes if one.pid == pid), None)

    return _ask(bus_id, find)


def _ask(bus_id: str, question: Callable[[Any, Any], int | None]) -> int | None:
    import pynvml  # It takes tens of milliseconds, which machines without such a GPU are spared.

    try:
        _initialize(pynvml)
        return question(pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(bus_id))
    except pynvml.NVMLError:
        return None


@functools.cache
def _initialize(nvml: Any) -> None:
    nvml.nvmlInit()
