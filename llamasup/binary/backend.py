"""Which backend to build, and whether this machine can build it."""

import functools
import platform
import subprocess
from enum import StrEnum
from pathlib import Path

from llamasup.errors import InputError

NVIDIA_SMI_SECONDS = 30
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"
# Other makers' display adapters only drive a server's or a virtual machine's console.
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}


class Backend(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    METAL = "metal"


def choose_backend(asked: Backend) -> Backend:
    """Settle `auto`. A GPU that is present is never passed over."""
    if asked is Backend.METAL and platform.system() != "Darwin":
        raise InputError("Metal exists only on macOS. Use --backend cpu or --backend cuda.")
    if asked is not Backend.AUTO:
        return asked
    if platform.system() == "Darwin":
        return Backend.METAL if platform.machine() == "arm64" else Backend.CPU
    return Backend.CUDA if has_nvidia_gpu() else Backend.CPU


@functools.cache
def gpu_maker() -> str | None:
    """Name the maker of this machine's best GPU, if it has any."""
    if platform.system() == "Darwin":
        return "Apple" if platform.machine() == "arm64" else None
    present = _makers_on_the_bus() | ({"NVIDIA"} if has_nvidia_gpu() else set())
    return next((maker for maker in _MAKERS.values() if maker in present), None)


def _makers_on_the_bus() -> set[str | None]:
    return {
        _MAKERS.get((device / "vendor").read_text().strip())
        for device in _PCI_DEVICES.glob("*")
        if (device / "class").read_text().startswith(_DISPLAY_CLASS)
    }


def has_nvidia_gpu() -> bool:
    # The bus shows a card whose driver is missing; nvidia-smi shows one under WSL.
    if "NVIDIA" in _makers_on_the_bus():
        return True
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, timeout=NVIDIA_SMI_SECONDS
        )
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        return True  # a driver that hangs is still a driver
    return b"GPU 0" in listed.stdout
