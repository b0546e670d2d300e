"""What this machine, and any cgroup around us, has to give."""

import ipaddress
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the controller, its limit's file, and the memory that cannot be reclaimed.
_MEMORY_FILES = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _cgroups(""):
        if limit := re.fullmatch(r"(\d+) (\d+)\s*", _read(group / "cpu.max")):
            count = min(count, math.ceil(int(limit[1]) / int(limit[2])))
    return count


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())])


def available_memory() -> int:
    """In bytes. Cached files count as available, mapped weights among them."""
    left = (limit - used for limit, used in _cgroup_memory())
    return min([psutil.virtual_memory().available, *left])


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for memory, in cgroups too. Elsewhere, 0."""
    return _counter(Path("/proc/vmstat"), "oom_kill")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield each limit around us, with the use of it that cannot be reclaimed."""
    for controller, limit_file, used in _MEMORY_FILES:
        for group in _cgroups(controller):
            if (limit := _read(group / limit_file).strip()).isdigit():
                yield int(limit), sum(_counter(group / "memory.stat", name) for name in used)


def _cgroups(controller: str) -> Iterator[Path]:
    """Our own group and those around it."""
    if own := re.search(
        rf"^\d+:{controller}:/(.*)", _read(Path("/proc/self/cgroup")), re.MULTILINE
    ):
        for group in (Path(own[1]), *Path(own[1]).parents):
            yield CGROUPS / controller / group


def _counter(path: Path, name: str) -> int:
    match = re.search(rf"^{name} (\d+)", _read(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
