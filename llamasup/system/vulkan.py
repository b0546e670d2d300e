"""Asking the Vulkan loader what kinds of devices it has, which llama-server does not list.

The question runs this file in a process of its own, since a driver may hang or crash.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

LOADER = "libvulkan.so.1"
QUERY_SECONDS = 30
_VERSION_1_2 = 1 << 22 | 2 << 12
_MAX_DEVICES = 64
# These are values of VkStructureType.
_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1
_FEATURES_2, _16BIT_STORAGE_FEATURES = 1000059000, 1000083000


class DeviceType(IntEnum):
    OTHER = 0
    INTEGRATED = 1
    DISCRETE = 2
    VIRTUAL = 3
    SOFTWARE = 4


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    type: DeviceType
    is_supported: bool  # llama.cpp needs Vulkan 1.2 and 16-bit storage.

    @property
    def is_usable_gpu(self) -> bool:
        return self.is_supported and self.type in (DeviceType.INTEGRATED, DeviceType.DISCRETE)


def list_devices(environment: Mapping[str, str], folders: Sequence[str] = ()) -> list[VulkanDevice]:
    """List the devices in the loader's order, or none if the loader or a driver fails.

    A loader in one of the `folders` is preferred to the system's.
    """
    loaders = (Path(folder, LOADER) for folder in folders)
    loader = next(filter(Path.exists, loaders), LOADER)
    try:
        result = subprocess.run(
            [sys.executable, "-I", __file__, loader],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=QUERY_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    # Drivers and layers may print lines of their own.
    rows = (json.loads(line) for line in result.stdout.splitlines() if line.startswith(b'["'))
    return [VulkanDevice(name, DeviceType(kind), is_supported) for name, kind, is_supported in rows]


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_uint32),
        ("engine", ctypes.c_char_p),
        ("engine_version", ctypes.c_uint32),
        ("api_version", ctypes.c_uint32),
    )


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("next", ctypes.c_void_p),
        ("flags", ctypes.c_uint32),
        ("application", ctypes.POINTER(_ApplicationInfo)),
        ("layers_and_extensions", ctypes.c_void_p * 4),
    )


class _Properties(ctypes.Structure):
    _fields_ = (
        ("api_version", ctypes.c_uint32),
        ("driver_and_ids", ctypes.c_uint32 * 3),
        ("type", ctypes.c_int),
        ("name", ctypes.c_char * 256),
        ("limits", ctypes.c_uint64 * 128),  # This is more room than the other fields take.
    )


class _Features(ctypes.Structure):
    """Every structure of features has this shape, with at most so many flags."""

    _fields_ = (("type", ctypes.c_int), ("next", ctypes.c_void_p), ("flags", ctypes.c_uint32 * 55))


def _query(loader: ctypes.CDLL) -> Iterator[tuple[str, int, bool]]:
    application = _ApplicationInfo(type=_APPLICATION_INFO, api_version=_VERSION_1_2)
    request = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, application=ctypes.pointer(application))
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MAX_DEVICES)
    handles = (ctypes.c_void_p * _MAX_DEVICES)()
    if loader.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)) < 0:
        return
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        return
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        properties, storage = _Properties(), _Features(_16BIT_STORAGE_FEATURES)
        loader.vkGetPhysicalDeviceProperties(handle, ctypes.byref(properties))
        if properties.api_version >= _VERSION_1_2:
            features = _Features(_FEATURES_2, ctypes.addressof(storage))
            loader.vkGetPhysicalDeviceFeatures2(handle, ctypes.byref(features))
        yield properties.name.decode(errors="replace"), properties.type, bool(storage.flags[0])


if __name__ == "__main__":
    for row in _query(ctypes.CDLL(sys.argv[1])):
        print(json.dumps(row), flush=True)
