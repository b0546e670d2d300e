"""Packages from npm, kept in the user's cache."""

import os
import shutil
import subprocess

from llamasup.system.folders import cache_folder, exclusive
from other_servers import conda_program

_FOLDER = cache_folder() / "test-agents"


def node_prefix(name, *packages):
    """Return the folder that has these packages, installed the first time."""
    prefix = _FOLDER / "-".join([name, *(one.rpartition("@")[2] for one in packages)])
    with exclusive(prefix, f"installing {', '.join(packages)}", print):
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", prefix, *packages]
            subprocess.run(install, env=node_environment(prefix), check=True)
            (prefix / "complete").touch()
    return prefix


def node_environment(prefix):
    """The variables with which Node.js, and the programs and modules of a prefix, are found."""
    node, modules = conda_program("nodejs-22", "nodejs=22", "node"), prefix / "node_modules"
    path = f"{modules}/.bin:{node.parent}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "NODE_PATH": str(modules)}
