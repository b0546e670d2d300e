"""A llama-server's GPUs: what they are called on this machine, and how much they have free."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llamasup.binary.backend import dedicated_memory
from llamasup.system import machine, nvml
from llamasup.system.vulkan import DeviceType, VulkanDevice

CUDA_CHOICE = "CUDA_VISIBLE_DEVICES"
VULKAN_CHOICE = "GGML_VK_VISIBLE_DEVICES"
# Each of a backend's variables chooses from the GPUs that the next one leaves.
CHOICES = {
    "CUDA": (CUDA_CHOICE,),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Vulkan": (VULKAN_CHOICE,),
}
# Mesa's drivers hide or reorder GPUs by these, before llama.cpp sees them.
MESA_CHOICES = ("MESA_VK_DEVICE_SELECT", "DRI_PRIME")
ASSUMED_DRIVER_BYTES = 400 << 20  # for CUDA and ROCm, where it cannot be measured
_PLAUSIBLE_DRIVER_BYTES = range(16 << 20, 1 << 30)
# The second line is added by our patch.
_LISTED = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)(?:\n +at (\S+))?", re.MULTILINE)


@dataclass(frozen=True)
class Device:
    name: str  # as the llama-server calls it
    description: str
    label: str  # as every worker of ours calls it, whichever GPUs each is shown
    total: int = 0
    free: int = 0  # when it was listed
    bus_id: str = ""
    driver: int = 0  # what the driver takes for each process, beyond its buffers
    type: DeviceType = DeviceType.OTHER  # Only Vulkan tells.
    uses_host_memory: bool = False  # Its buffers count against the host's memory too.

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def has_nvml(self) -> bool:
        return self.backend == "CUDA" and bool(self.bus_id)


def is_metal(name: str) -> bool:
    return name.rstrip("0123456789") in ("MTL", "Metal")


def parse_devices(listing: str) -> list[Device]:
    """Read the output of --list-devices. BLAS is listed too, with no memory, and is left out."""
    return [
        Device(name, text, name, int(total) << 20, int(free) << 20, bus_id)
        for name, text, total, free, bus_id in _LISTED.findall(listing)
        if int(total)
    ]


def with_its_driver(gpu: Device) -> Device:
    """Measure the driver's share: the process that has just listed this GPU had to pay it too."""
    share = ASSUMED_DRIVER_BYTES if gpu.backend in ("CUDA", "ROCm") else 0
    free = nvml.free_memory(gpu.bus_id) if gpu.has_nvml else None
    if free is not None and free - gpu.free in _PLAUSIBLE_DRIVER_BYTES:
        share = free - gpu.free
    return dataclasses.replace(gpu, driver=share, free=min(gpu.free + share, gpu.total))


def with_its_type(gpu: Device, known: Sequence[VulkanDevice]) -> Device:
    """Tell an integrated or a software device from a card, by what the Vulkan loader lists."""
    types = (one.type for one in known if gpu.backend == "Vulkan" and one.name == gpu.description)
    kind = next(types, DeviceType.OTHER)
    if kind not in (DeviceType.INTEGRATED, DeviceType.SOFTWARE):
        return dataclasses.replace(gpu, type=kind)
    # Firmware may give an integrated GPU most of the RAM, which the host then never sees.
    is_shared = dedicated_memory(gpu.bus_id) < gpu.total / 2
    gpu = dataclasses.replace(gpu, type=kind, uses_host_memory=is_shared)
    return dataclasses.replace(gpu, free=within_host_memory(gpu, gpu.free))


def within_host_memory(gpu: Device, free: int) -> int:
    """Bound a driver's figure, which may overlook other programs and our cgroup's limit."""
    if not gpu.uses_host_memory:
        return free
    return min(free, machine.available_memory() + dedicated_memory(gpu.bus_id))


def chosen_as(gpu: Device, environment: Mapping[str, str]) -> str:
    """Return the number or the UUID by which an environment has chosen this GPU."""
    entry = gpu.name.removeprefix(gpu.backend)
    for variable in CHOICES.get(gpu.backend, ()):
        entries = re.findall(r"[^\s,]+", environment.get(variable, ""))
        if entry.isdigit() and int(entry) < len(entries):
            entry = entries[int(entry)]
    return entry
