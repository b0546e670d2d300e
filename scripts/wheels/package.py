"""Packing compiled files into wheels. Each is staged in a copy, so the checkout stays clean."""

import os
import platform
import shutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

import tomlkit

from llamasup.binary.backend import Backend
from llamasup.binary.chat_page import SHIPPED
from llamasup.binary.wheel import EXTRAS, FOLDER, extra_library
from llamasup.errors import BuildError
from llamasup.events import Listener
from llamasup.system.tools import ToolError, helper_environment, pip, run_tool
from wheels import licenses
from wheels.portable import OLDEST_MACOS

ROOT = Path(__file__).parents[2]
_CUDA_RUNTIMES = {
    b"libcudart.so.12": ["nvidia-cublas-cu12", "nvidia-cuda-runtime-cu12"],
    b"libcudart.so.13": ["nvidia-cublas>=13,<14", "nvidia-cuda-runtime>=13,<14"],
}
# An extra gets these from the server's wheel, from NVIDIA's wheels or from the GPU's driver.
_PROVIDED = {
    Backend.CUDA: ["libggml-base.so", "libcuda.so.1", "libcudart.so.*", "libcublas*.so.*"],
    Backend.VULKAN: ["libggml-base.so", "libvulkan.so.1"],
}


class Packer:
    def __init__(self, source: Path, output: Path, listener: Listener) -> None:
        self._source = source
        self._output = output
        tools = ["auditwheel>=6.8,<7", "patchelf"] if sys.platform == "linux" else ["pip"]
        self._programs = helper_environment("wheel-tools", [tools], listener)

    def server_wheel(self, backend: Backend, compiled: Path, page: Path) -> Path:
        """Pack llamasup itself. Only this wheel has the GPU extras, as only it can load them."""
        pyproject = _pyproject()
        project = pyproject["project"]
        for extra in EXTRAS:
            requirement = f"llamasup-{extra}=={project['version']}; sys_platform == 'linux'"
            project["optional-dependencies"][extra] = [requirement]
        with tempfile.TemporaryDirectory() as folder:
            stage, clutter = Path(folder), shutil.ignore_patterns("__pycache__")
            for name in ("llamasup", "vendor-build"):
                shutil.copytree(ROOT / name, stage / name, ignore=clutter)
            shutil.copy(ROOT / "README.md", stage)
            shutil.copytree(page, stage / "llamasup" / SHIPPED.name)
            return self._pack(stage, pyproject, backend, compiled)

    def extra_wheel(self, backend: Backend, compiled: Path) -> Path:
        ours = _pyproject()
        version = ours["project"]["version"]
        pyproject = {
            "build-system": ours["build-system"],
            "project": {
                "name": f"llamasup-{backend}",
                "version": version,
                "description": f"The {backend} backend of llamasup's llama-server.",
                "requires-python": ours["project"]["requires-python"],
                "dependencies": [f"llamasup=={version}", *_requirements(backend, compiled)],
            },
            "tool": {"hatch": {"build": {"targets": {"wheel": {"packages": ["llamasup"]}}}}},
        }
        with tempfile.TemporaryDirectory() as folder:
            return self._pack(Path(folder), pyproject, backend, compiled)

    def _pack(
        self, stage: Path, pyproject: dict[str, Any], backend: Backend, compiled: Path
    ) -> Path:
        shutil.copytree(compiled, stage / "llamasup" / FOLDER.name)
        shutil.copy(ROOT / "LICENSE", stage)
        shutil.copy(Path(__file__).with_name("hatch_build.py"), stage)
        text = licenses.licenses_text(self._source, backend)
        (stage / licenses.FILE_NAME).write_text(text, encoding="utf-8")
        pyproject["project"]["license-files"] = ["LICENSE", licenses.FILE_NAME]
        pyproject["tool"]["hatch"]["build"]["hooks"] = {"custom": {"platform": _platform()}}
        (stage / "pyproject.toml").write_text(tomlkit.dumps(pyproject), encoding="utf-8")
        try:
            pip(self._programs, "wheel", "--no-deps", "--wheel-dir", stage / "built", stage)
            (wheel,) = (stage / "built").iterdir()
            if sys.platform == "linux":
                wheel = self._audit(wheel, backend, stage / "audited")
        except ToolError as error:
            raise BuildError(f"The {backend} wheel could not be packed; {error}") from error
        _require_unchanged(wheel, compiled)
        self._output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, self._output))

    def _audit(self, wheel: Path, backend: Backend, folder: Path) -> Path:
        """Have auditwheel give the wheel the oldest manylinux tag that is true of it."""
        excluded = [f"--exclude={name}" for name in _PROVIDED.get(backend, ())]
        path = os.pathsep.join([str(self._programs), *os.get_exec_path()])
        repair: list[str | Path] = [self._programs / "auditwheel", "repair", "--wheel-dir", folder]
        run_tool([*repair, *excluded, wheel], variables={"PATH": path})
        (audited,) = folder.iterdir()
        return audited


def _require_unchanged(wheel: Path, compiled: Path) -> None:
    """auditwheel edits a file that needs a foreign library, and its hash would then be wrong."""
    with zipfile.ZipFile(wheel) as archive:
        for file in compiled.iterdir():
            if archive.read(f"llamasup/{FOLDER.name}/{file.name}") != file.read_bytes():
                raise BuildError(
                    f"auditwheel has changed {file.name}, which needs a library that the wheel "
                    "lacks. Build it without that library."
                )


def _requirements(backend: Backend, compiled: Path) -> list[str]:
    """Name NVIDIA's wheels of the release that the library is linked with."""
    if backend is not Backend.CUDA:
        return []
    library = (compiled / extra_library(backend)).read_bytes()
    for name, requirements in _CUDA_RUNTIMES.items():
        if name in library:
            return requirements
    raise BuildError("The cuda wheel needs CUDA 12 or 13. Name that toolkit with --cuda-toolkit.")


def _pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def _platform() -> str:
    system = "linux" if sys.platform == "linux" else f"macosx_{OLDEST_MACOS.replace('.', '_')}"
    return f"{system}_{platform.machine()}"
