"""Older llama-server builds from conda-forge, installed once into the user's cache."""

import shutil
import subprocess

from llamasup.folders import cache_folder, exclusive
from prerequisites import require

BUILDS = ("b5649", "b6191", "b6441", "b6999", "b7423", "b8224", "b9222")
PIN = "pin"
_FOLDER = cache_folder() / "test-servers"  # settled now, before a test moves the cache


def older_server(build):
    prefix = _FOLDER / build
    with exclusive(prefix, f"installing {build}", print):
        if not (prefix / "complete").exists():
            require(shutil.which("micromamba"), "micromamba")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
            subprocess.run(
                [*create, "-c", "conda-forge", f"llama.cpp={build[1:]}=cpu*"], check=True
            )
            (prefix / "complete").touch()
    return prefix / "bin" / "llama-server"
