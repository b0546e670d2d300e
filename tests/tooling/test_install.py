"""The package works when installed, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamasup.binary.pin import load_pin
from mini_upstream import git
from other_servers import conda_program
from running import chat

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_build_and_run_work_once_installed(
    programs, origin, server, tiny, launch, tmp_path, monkeypatch
):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pip = [programs / "pip", "--quiet"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, clone], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        git(clone, "init", "--quiet")
        git(clone, "add", ".")
        git(clone, "commit", "--quiet", "--message", "copy")
        requirement = f"git+{clone.as_uri()}"
    subprocess.run([*pip, "uninstall", "--yes", "llamasup"], check=True)
    subprocess.run([*pip, "install", requirement], check=True)
    shutil.rmtree(clone)

    # It finds the cached build only if the pin and the patches were shipped, byte for byte.
    cached = tmp_path / "home" / "cache" / "llama.cpp" / load_pin().folder.name / server.parent.name
    shutil.copytree(server.parent, cached)
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("LLAMASUP_SERVER")
    command = [programs / "llamasup"]
    built = subprocess.check_output(
        [*command, "build", "--backend", "cpu"], text=True, cwd=tmp_path
    )
    assert Path(built.splitlines()[-1]) == (cached / "llama-server").resolve()
    running = launch(tiny, "--flash-attn", "on", command=command, cwd=tmp_path)
    assert running.worker.exe() == built.strip()
    assert running.http.post("/v1/chat/completions", json=chat(2)).status_code == 200


@pytest.mark.parametrize("name", ["backends.yml", "release.yml"])
def test_the_workflow_passes_actionlint(pytestconfig, name):
    actionlint = conda_program("actionlint", "actionlint", "actionlint")
    workflow = pytestconfig.rootpath / ".github" / "workflows" / name
    result = subprocess.run([actionlint, workflow], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
