"""What a Vulkan build needs. All that is missing is named at once, before any compiling."""

import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.devices import VULKAN_CHOICE
from llamasup.binary.toolchain import ToolchainError
from llamasup.system import vulkan
from llamasup.system.tools import ToolError, run_tool

SYSTEM = (Path("/usr/local"), Path("/usr"))
RENDER_NODES = Path("/dev/dri")
OLDEST_HEADERS = 272  # llama.cpp uses VK_EXT_layer_settings, which came with 1.3.272.
# A machine may have 32-bit libraries too, in `lib` or under another architecture's name.
_LIBRARY_FOLDERS = (f"lib/{platform.machine()}-linux-gnu", "lib64", "lib")
_INSTALLERS = {
    "apt": "sudo apt install",
    "dnf": "sudo dnf install",
    "pacman": "sudo pacman -S",
}
_OTHER_SDK = "set VULKAN_SDK to the folder of LunarG's SDK or of a conda environment"


@dataclass(frozen=True)
class _Part:
    name: str
    packages: tuple[str, str, str]  # for each of the installers


_GLSLC, _HEADERS = "Vulkan_GLSLC_EXECUTABLE", "Vulkan_INCLUDE_DIR"
_SPIRV, _LOADER = "SPIRV-Headers_DIR", "Vulkan_LIBRARY"
_PARTS = {
    _GLSLC: _Part("the shader compiler glslc", ("glslc", "glslc", "shaderc")),
    _HEADERS: _Part("the Vulkan headers", ("libvulkan-dev", "vulkan-headers", "vulkan-headers")),
    _SPIRV: _Part("the SPIR-V headers", ("spirv-headers", "spirv-headers-devel", "spirv-headers")),
    _LOADER: _Part("the Vulkan loader", ("libvulkan1", "vulkan-loader", "vulkan-icd-loader")),
}
_DRIVER = _Part(
    "a Vulkan driver", ("mesa-vulkan-drivers", "mesa-vulkan-drivers", "vulkan-radeon vulkan-intel")
)


@dataclass(frozen=True)
class Sdk:
    paths: dict[str, Path]  # by the CMake variable that names each part

    @property
    def library_folders(self) -> list[str]:
        """Name the loader's folder, unless the system would look there anyway."""
        folder = self.paths[_LOADER].parent
        return [] if any(map(folder.is_relative_to, SYSTEM)) else [str(folder)]

    def variables(self) -> dict[str, str]:
        """Name every part for CMake, so that it uses the ones that were checked."""
        return {name: str(path) for name, path in self.paths.items()} | {
            "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
            "CMAKE_INSTALL_RPATH": ";".join(self.library_folders),
        }


def find_sdk(cmake: Mapping[str, str] | None = None, *, needs_a_gpu: bool = False) -> Sdk:
    """Find each part where its CMake variable says, else in VULKAN_SDK, else in the system.

    With `needs_a_gpu`, it is also an error if Vulkan has no GPU here that llama.cpp can use.
    """
    found = _find_parts(cmake or {})
    paths = {name: path for name, path in found.items() if path}
    faults: list[tuple[str, str]] = []
    if missing := [_PARTS[name] for name, path in found.items() if not path]:
        cause = f"A Vulkan build lacks {', '.join(part.name for part in missing)}."
        faults.append((cause, f"Run {_install_command(missing)}, or {_OTHER_SDK}."))
    if _HEADERS in paths and (version := _header_version(paths[_HEADERS])) < OLDEST_HEADERS:
        cause = (
            f"The Vulkan headers in {paths[_HEADERS]} are of release {version}, and llama.cpp "
            f"needs 1.3.{OLDEST_HEADERS} or later."
        )
        faults.append((cause, f"For newer headers, {_OTHER_SDK}."))
    if _GLSLC in paths:
        try:
            run_tool([paths[_GLSLC], "--version"])
        except ToolError as error:
            faults.append((f"{paths[_GLSLC]} does not work; {error}", "Install glslc again."))
    folders = Sdk(paths).library_folders if _LOADER in paths else []
    if needs_a_gpu and (fault := driver_fault(vulkan.list_devices(os.environ, folders))):
        faults.append(fault)
    if faults:
        causes, fixes = zip(*faults, strict=True)
        raise ToolchainError(" ".join(causes), " ".join(fixes))
    return Sdk(paths)


def driver_fault(devices: Sequence[vulkan.VulkanDevice]) -> tuple[str, str] | None:
    """Return why none of these devices is a GPU to use, and what to do about it."""
    if any(device.is_usable_gpu for device in devices):
        return None
    hardware = [device for device in devices if device.type is not vulkan.DeviceType.SOFTWARE]
    if old := [device.name for device in hardware if not device.is_supported]:
        cause = f"{old[0]} lacks Vulkan 1.2 or 16-bit storage, which llama.cpp needs."
        return cause, "Update its driver, if there is a newer one."
    nodes = sorted(RENDER_NODES.glob("renderD*"))
    if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        fix = "Join its group, usually with `sudo usermod -aG render $USER`, and log in again."
        return f"This user may not open the GPU's {nodes[0]}.", fix
    others = f", only {', '.join(device.name for device in devices)}" if devices else ""
    if devices and not hardware:
        others += f". A software device is slow, and is used only if {VULKAN_CHOICE} names it"
    fix = f"Install its driver with {_install_command([_DRIVER])}."
    if not nodes:
        fix += f" There is no GPU in {RENDER_NODES}: a container needs `--device {RENDER_NODES}`."
    return f"Vulkan finds no GPU{others}.", fix


def _find_parts(cmake: Mapping[str, str]) -> dict[str, Path | None]:
    sdk = [Path(folder).expanduser().absolute()] if (folder := os.getenv("VULKAN_SDK")) else []
    if sdk and not sdk[0].is_dir():
        raise ToolchainError(f"VULKAN_SDK names {folder}, which is no folder.", "Correct it.")
    roots = [*sdk, *SYSTEM]
    programs = os.pathsep.join([*(str(root / "bin") for root in sdk), *os.get_exec_path()])
    glslc = shutil.which(cmake.get(_GLSLC, "glslc"), path=programs)
    includes = [root / "include" for root in roots]
    # The system's loader suits its drivers, and lets the build outlive the SDK's folder.
    loaders = [root / one / vulkan.LOADER for root in (*SYSTEM, *sdk) for one in _LIBRARY_FOLDERS]
    packages = [
        root / one / "cmake/SPIRV-Headers" for root in roots for one in ("share", *_LIBRARY_FOLDERS)
    ]

    def first(variable: str, candidates: Sequence[Path], holding: str = "") -> Path | None:
        paths = [Path(cmake[variable]).absolute()] if variable in cmake else candidates
        return next((path for path in paths if (path / holding).exists()), None)

    return {
        _GLSLC: Path(glslc).absolute() if glslc else None,
        _HEADERS: first(_HEADERS, includes, "vulkan/vulkan.hpp"),
        _SPIRV: first(_SPIRV, packages, "SPIRV-HeadersConfig.cmake"),
        _LOADER: first(_LOADER, loaders),
    }


def _header_version(include: Path) -> int:
    header = include / "vulkan/vulkan_core.h"
    text = header.read_text(errors="replace") if header.exists() else ""
    version = re.search(r"^#define VK_HEADER_VERSION (\d+)", text, re.MULTILINE)
    return int(version[1]) if version else 0


def _install_command(parts: Sequence[_Part]) -> str:
    """Return this system's command, or Debian's as an example."""
    commands = {
        program: f"`{command} {' '.join(part.packages[index] for part in parts)}`"
        for index, (program, command) in enumerate(_INSTALLERS.items())
    }
    own = (command for program, command in commands.items() if shutil.which(program))
    return next(own, f"the like of {commands['apt']}")
