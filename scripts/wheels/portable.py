"""Compiling the pin so that it runs on other machines, and from any folder."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary import manifest
from llamasup.binary.backend import Backend
from llamasup.binary.build import BINARY_NAME, RPC_SERVER_NAME
from llamasup.binary.cmake import WorkFolder
from llamasup.binary.cuda import find_toolkit
from llamasup.binary.pin import Pin
from llamasup.binary.recipe import cmake_variables, recipe_hash
from llamasup.binary.source import prepare_source
from llamasup.binary.toolchain import BYTES_PER_JOB, find_toolchain, job_count
from llamasup.binary.verify import verify
from llamasup.binary.vulkan import find_sdk
from llamasup.binary.wheel import EXTRAS, extra_library, extra_manifest
from llamasup.events import Listener, Notice
from llamasup.system.folders import exclusive

OLDEST_MACOS = "14.0"
OPENMP = "libgomp.so.1"
# T4, A100, RTX 30, RTX 40, H100 and RTX 50. The driver compiles H100's code for other new GPUs.
CUDA_ARCHITECTURES = "75-real;80-real;86-real;89-real;90;120a-real"
# CUDA 13's wheels share the first of these folders, and CUDA 12's have the others.
_NVIDIAS_WHEELS = [f"$ORIGIN/../../nvidia/{one}/lib" for one in ("cu13", "cublas", "cuda_runtime")]
# Each backend is a library beside the server, which picks the best of the CPU's at run time.
_LINUX = {
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON",  # A wheel cannot hold symbolic links.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
}
_VARIABLES = {
    Backend.CPU: _LINUX | {"GGML_CPU_ALL_VARIANTS": "ON"},
    Backend.METAL: {"CMAKE_OSX_DEPLOYMENT_TARGET": OLDEST_MACOS},
    Backend.VULKAN: _LINUX,
    Backend.CUDA: _LINUX
    | {
        "CMAKE_INSTALL_RPATH": ";".join(["$ORIGIN", *_NVIDIAS_WHEELS]),
        "CMAKE_CUDA_ARCHITECTURES": CUDA_ARCHITECTURES,
        "GGML_CUDA_NCCL": "OFF",
    },
}


@dataclass(frozen=True)
class Recipe:
    backend: Backend
    variables: dict[str, str]
    toolkit: dict[str, str]  # These name this machine's files, so no manifest has them.
    users: Sequence[str]  # the variables that the user has given


def recipe_for(
    pin: Pin, backend: Backend, cmake: Mapping[str, str], cuda_toolkit: Sequence[Path]
) -> Recipe:
    """Raise if a part of the backend's toolkit is missing."""
    checked = cmake_variables(pin, backend, {"GGML_NATIVE": "OFF", **cmake})
    # Upstream turns this on where the build machine has the library, which others then lack.
    variables = checked | {"GGML_RPC_RDMA": "OFF"} | _VARIABLES[backend] | dict(cmake)
    toolkit = {}
    if backend is Backend.CUDA:
        toolkit = find_toolkit(cuda_toolkit, cmake).variables()
    elif backend is Backend.VULKAN:
        toolkit = find_sdk(cmake).variables()
    return Recipe(backend, variables, toolkit, [*cmake])


def compile_portable(pin: Pin, recipe: Recipe, listener: Listener) -> Path:
    """Return the cached folder of what a wheel adds to llamasup/bin, compiling it if need be."""
    variables = recipe.toolkit | recipe.variables
    folder = pin.folder / f"wheel-{recipe.backend}-{recipe_hash(variables)}"
    with exclusive(folder, "building the same wheel", listener):
        if not folder.exists():
            tools, source = find_toolchain(listener), prepare_source(pin, listener)
            work = WorkFolder(folder.with_suffix(".work"), source, tools, listener)
            listener(Notice(f"Building llama.cpp {pin.version} for the {recipe.backend} wheel"))
            work.configure(variables, recipe.users, tuned=True)
            staged = work.folder / "staged"
            shutil.rmtree(staged, ignore_errors=True)
            (_stage_extra if recipe.backend in EXTRAS else _stage_server)(pin, recipe, work, staged)
            staged.rename(folder)
            shutil.rmtree(work.folder)
    return folder


def _stage_server(pin: Pin, recipe: Recipe, work: WorkFolder, staged: Path) -> None:
    jobs = job_count(BYTES_PER_JOB[recipe.backend])
    shutil.copytree(work.compile(jobs, [BINARY_NAME, RPC_SERVER_NAME]), staged)
    server, cache = staged / BINARY_NAME, work.cache()
    if sys.platform == "linux":  # OpenMP's runtime comes with a compiler, which users may lack.
        where = [cache["CMAKE_CXX_COMPILER"], f"-print-file-name={OPENMP}"]
        shutil.copy(subprocess.check_output(where, text=True).strip(), staged / OPENMP)
    verify(server, recipe.backend, recipe.variables, work)
    beside = sorted(path.name for path in staged.iterdir() if path != server)
    record = manifest.manifest_of(
        server, pin, recipe.backend, recipe.variables, cache, beside=beside
    )
    manifest.write(record, staged / manifest.FILE_NAME)


def _stage_extra(pin: Pin, recipe: Recipe, work: WorkFolder, staged: Path) -> None:
    backend = recipe.backend
    built = work.compile(job_count(BYTES_PER_JOB[backend]), [f"ggml-{backend}"])
    staged.mkdir()
    library = Path(shutil.copy(built / extra_library(backend), staged))
    record = manifest.manifest_of(library, pin, backend, recipe.variables, work.cache())
    manifest.write(record, staged / extra_manifest(backend))
