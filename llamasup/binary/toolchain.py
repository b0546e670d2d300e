"""The programs that a build needs, and how much of the machine it may use."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.backend import Backend
from llamasup.errors import BuildError
from llamasup.events import Listener
from llamasup.system import machine
from llamasup.system.tools import ToolError, helper_environment, run_tool

OLDEST_CMAKE = (3, 19)  # what upstream's Vulkan backend asks for
BYTES_PER_JOB = {
    Backend.CPU: 2 << 30,
    Backend.METAL: 2 << 30,
    Backend.CUDA: 4 << 30,
    Backend.VULKAN: 3 << 30,
}


class ToolchainError(BuildError):
    """A build tool is missing or broken. `doctor` shows the cause and the fix apart."""

    def __init__(self, cause: str, fix: str, separator: str = "\n") -> None:
        super().__init__(cause, fix, separator)
        self.cause, self.fix, self._separator = cause, fix, separator

    def __str__(self) -> str:
        return self.cause + self._separator + self.fix


@dataclass(frozen=True)
class Toolchain:
    cmake: Path
    ninja: Path


def find_toolchain(listener: Listener) -> Toolchain:
    """Check for the compilers, and take CMake and Ninja from their wheels if need be."""
    for compiler in compilers():
        program_version(compiler)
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


def compilers() -> list[str]:
    """Name the C and C++ compilers that CMake will use."""
    named = (os.environ.get("CC", ""), "cc"), (os.environ.get("CXX", ""), "c++")
    return [(shlex.split(command) or [default])[0] for command, default in named]


def program_version(name: str) -> str:
    """Return a tool's version line. The tool is run, since on macOS it can be a mere stub."""
    lines: list[str] = []
    try:
        run_tool([name, "--version"], on_line=lines.append)
    except ToolError as error:
        if sys.platform == "darwin":
            advice = "`xcode-select --install`"
        else:
            advice = (
                "`sudo apt install build-essential git` (Debian, Ubuntu) "
                "or `sudo dnf install gcc-c++ git` (Fedora)"
            )
        cause = f"The build needs a C and a C++ compiler and git, but {error}"
        raise ToolchainError(cause, f"Install them with {advice}.") from error
    return "".join(lines[:1])


def _cmake_version(cmake: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in re.findall(r"\d+", program_version(cmake))[:2])
    except BuildError:
        return ()


def job_count(bytes_per_job: int) -> int:
    """Return how many compile jobs both the cores and the free memory allow."""
    return max(1, min(machine.cores(), machine.available_memory() // bytes_per_job))
