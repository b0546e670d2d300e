import functools
import subprocess
import sys
from pathlib import Path

import pytest

from installed import Installed


@pytest.fixture(scope="session", autouse=True)
def clean_environment():
    """Unlike all other tests, these need no build of the pin."""


@pytest.fixture(scope="session")
def wheels(pytestconfig, tmp_path_factory):
    """The folder that holds this wheel and the server's. Compiled files are cached."""
    if named := pytestconfig.getoption("--wheels"):
        return lambda *_: Path(named).resolve()
    folder = tmp_path_factory.mktemp("dist")
    script = [sys.executable, pytestconfig.rootpath / "scripts" / "build_wheels.py"]
    script += [f"-D{one}" for one in pytestconfig.getoption("--wheel-variable") or ()]

    @functools.cache
    def build(*words):
        subprocess.run([*script, *words, "--output", folder], check=True)
        return folder

    build("server")
    return build


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    return lambda *what: Installed(tmp_path_factory.mktemp("installed"), *what)


@pytest.fixture
def start(launch, tiny, tmp_path):
    """Start `llamasup run` of an installation, on the tiny model."""

    def run(installed, *words, **variables):
        command = installed.command(tmp_path, **variables)
        return launch(tiny, *words, command=command, cwd=tmp_path)

    return run
