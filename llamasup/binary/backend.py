"""Which backend to build, and whether this machine can build it."""

import platform
import subprocess
from enum import StrEnum
from pathlib import Path

from llamasup.errors import InputError

NVIDIA_SMI_SECONDS = 30
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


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


def has_nvidia_gpu() -> bool:
    # The bus shows a card whose driver is missing; nvidia-smi shows one under WSL.
    for device in _PCI_DEVICES.glob("*"):
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
        if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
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
