"""Older llama-server builds and other programs from conda-forge, kept in the user's cache."""

import shutil
import subprocess

from llamasup.system.folders import cache_folder, exclusive
from prerequisites import require

BUILDS = ("b5649", "b6191", "b6441", "b6999", "b7423", "b8224", "b9222")
PIN = "pin"
# The solver would pick a newer glslang, whose shaders this shaderc's optimizer refuses.
VULKAN_PACKAGES = (
    *("shaderc=2026.2", "glslang=16.2", "spirv-headers"),
    *("libvulkan-headers", "libvulkan-loader", "mesa-lavapipe"),
)
_FOLDER = cache_folder() / "test-servers"  # settled now, before a test moves the cache


def older_server(build):
    return conda_program(build, f"llama.cpp={build[1:]}=cpu*", "llama-server")


def conda_program(folder, package, name):
    return conda_prefix(folder, package) / "bin" / name


def conda_prefix(folder, *packages):
    prefix = _FOLDER / folder
    with exclusive(prefix, f"installing {', '.join(packages)}", print):
        if not (prefix / "complete").exists():
            require(shutil.which("micromamba"), "micromamba")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
            subprocess.run([*create, "-c", "conda-forge", *packages], check=True)
            (prefix / "complete").touch()
    return prefix
