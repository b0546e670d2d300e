"""The programs that a build needs, and how much of the machine it may use."""

import math
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from llamasup.errors import BuildError
from llamasup.events import Listener
from llamasup.tools import ToolError, helper_environment, run_tool

OLDEST_CMAKE = (3, 18)  # what upstream's CUDA backend asks for
GIB = 1 << 30
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Toolchain:
    cmake: Path
    ninja: Path


def find_toolchain(listener: Listener) -> Toolchain:
    """Check for the compilers, and take CMake and Ninja from their wheels if need be."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        require_program(shlex.split(os.environ.get(variable) or default)[0])
    cmake, ninja = shutil.which("cmake"), shutil.which("ninja")
    if cmake and ninja and _cmake_version(cmake) >= OLDEST_CMAKE:
        return Toolchain(Path(cmake), Path(ninja))
    try:
        programs = helper_environment("cmake-and-ninja", [["cmake", "ninja"]], listener)
    except ToolError as error:
        raise BuildError(
            f"CMake or Ninja is missing, and their wheels could not be installed; {error}\n"
            "Install both with your system's package manager."
        ) from error
    return Toolchain(programs / "cmake", programs / "ninja")


def require_program(name: str) -> Path:
    """A compiler or git. On macOS both are stubs until the developer tools are installed."""
    try:
        run_tool([name, "--version"])
    except ToolError as error:
        if sys.platform == "darwin":
            advice = "`xcode-select --install`"
        else:
            advice = (
                "`sudo apt install build-essential git` (Debian, Ubuntu) "
                "or `sudo dnf install gcc-c++ git` (Fedora)"
            )
        raise BuildError(
            f"The build needs a C and a C++ compiler and git, but {error}\n"
            f"Install them with {advice}."
        ) from error
    return Path(name)


def _cmake_version(cmake: str) -> tuple[int, ...]:
    lines: list[str] = []
    try:
        run_tool([cmake, "--version"], on_line=lines.append)
    except ToolError:
        return ()
    return tuple(int(part) for part in re.findall(r"\d+", "".join(lines[:1]))[:2])


def job_count(bytes_per_job: int) -> int:
    """As many compilers as there are cores, and memory, for."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    for quota, period in _cgroup_limits("cpu.max"):
        cores = min(cores, math.ceil(quota / period))
    for (limit,) in _cgroup_limits("memory.max"):
        memory = min(memory, limit)
    return max(1, min(cores, memory // bytes_per_job))


def _cgroup_limits(name: str) -> list[list[int]]:
    """The numbers in this limit's file, for each enclosing cgroup that sets it."""
    try:
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    except OSError:
        return []
    files = [_CGROUPS / group / name for group in (Path(own), *Path(own).parents)]
    limits = [file.read_text().split() for file in files if file.is_file()]
    return [[int(word) for word in words] for words in limits if words[0] != "max"]
