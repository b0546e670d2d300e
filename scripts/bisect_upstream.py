"""Find the first upstream commit at which a command fails, with `git bisect run`."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from llamasup.binary.backend import Backend, choose_backend
from llamasup.binary.build import BINARY_NAME
from llamasup.binary.cmake import WorkFolder
from llamasup.binary.cuda import find_toolkit
from llamasup.binary.git import git
from llamasup.binary.pin import load_pin
from llamasup.binary.recipe import cmake_variables
from llamasup.binary.toolchain import BYTES_PER_JOB, find_toolchain, job_count
from llamasup.binary.vulkan import find_sdk
from llamasup.cli.common import reporting
from llamasup.errors import BuildError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.tools import ToolError

# What `git bisect run` makes of an exit status.
GOOD, BAD, SKIP = 0, 1, 125
# Carries our folder and variables through git, which changes both, to each step.
_CALLER = "LLAMASUP_BISECT_CALLER"
_VERDICTS = {GOOD: "passes", BAD: "fails", SKIP: "cannot be tested"}


def main(
    good: Annotated[str, typer.Argument(help="A commit or tag at which the command passes.")],
    bad: Annotated[str, typer.Argument(help="A later one at which it fails.")],
    command: Annotated[list[str], typer.Argument(help="After --. Status 125 skips a commit.")],
    repository: Annotated[str | None, typer.Option(help="By default, the pin's.")] = None,
    backend: Backend = Backend.AUTO,
) -> None:
    """Print the first commit at which COMMAND fails.

    Each commit is built without our patches, and is in LLAMASUP_SERVER when COMMAND runs.
    """
    with reporting() as console:
        backend = choose_backend(backend)
        if caller := os.environ.get(_CALLER):  # git is calling us back
            working_folder, variables = json.loads(caller)
            os.chdir(working_folder)
            os.environ.clear()
            os.environ.update(variables)
        origin = repository or load_pin().repository
        origin = str(Path(origin).resolve()) if Path(origin).exists() else origin
        folder = cache_folder() / "bisect" / hashlib.sha256(origin.encode()).hexdigest()[:8]
        clone = folder / "source"
        if caller:
            raise typer.Exit(_test(clone, backend, command, console))
        if shutil.which(command[0]) is None:
            raise InputError(f"{command[0]} is not a program. It is run without a shell.")
        with exclusive(folder, "bisecting", console):
            _update(clone, origin, console)
            ends = _resolve(clone, good), _resolve(clone, bad)
            for name, commit, expected in zip((good, bad), ends, (GOOD, BAD), strict=True):
                git(clone, "checkout", "--quiet", "--force", "--detach", commit)
                if (verdict := _test(clone, backend, command, console)) != expected:
                    side = "GOOD" if expected == GOOD else "BAD"
                    raise InputError(
                        f"The command {_VERDICTS[verdict]} at {name}. Choose another {side}."
                    )
            os.environ[_CALLER] = json.dumps([str(Path.cwd()), dict(os.environ)])
            again = [sys.executable, str(Path(__file__).resolve())]
            again += ["--repository", origin, "--backend", backend, good, bad, "--", *command]
            typer.echo(_bisect(clone, *ends, again))


def _update(clone: Path, origin: str, listener: Listener) -> None:
    listener(Notice(f"Fetching {origin}"))
    clone.mkdir(parents=True, exist_ok=True)
    git(clone, "init", "--quiet")
    branches = ["refs/heads/*:refs/remotes/*", "HEAD:refs/origin-HEAD"]
    git(clone, "fetch", "--quiet", "--force", "--tags", origin, *branches)


def _resolve(clone: Path, name: str) -> str:
    theirs = re.sub(r"^HEAD\b", "origin-HEAD", name)  # the clone's own is wherever we left it
    lines: list[str] = []
    try:
        git(clone, "rev-parse", "--verify", f"{theirs}^{{commit}}", on_line=lines.append)
    except ToolError:
        raise InputError(f"The repository has no {name}. Name a commit, tag or branch.") from None
    return lines[-1]


def _test(clone: Path, backend: Backend, command: list[str], listener: Listener) -> int:
    """Build what is checked out, reusing the last build's objects, and run the command."""
    variables = cmake_variables(load_pin(), backend, {})
    del variables["LLAMA_BUILD_COMMIT"], variables["LLAMA_BUILD_NUMBER"]  # git knows these
    variables["LLAMA_CURL"] = "OFF"  # older commits want libcurl otherwise
    if backend is Backend.CUDA:
        variables |= find_toolkit(()).variables()
    elif backend is Backend.VULKAN:
        variables |= find_sdk().variables()
    work = WorkFolder(clone.with_name(backend.value), clone, find_toolchain(listener), listener)
    try:
        work.configure(variables, users=())
        binary = work.compile(job_count(BYTES_PER_JOB[backend]), [BINARY_NAME]) / BINARY_NAME
    except BuildError as error:
        listener(Notice(f"This commit does not build. {error}", Level.WARNING))
        return SKIP
    environment = os.environ | {"LLAMASUP_SERVER": str(binary)}
    status = subprocess.run(command, env=environment, stdout=sys.stderr).returncode
    return status if status in (GOOD, SKIP) else BAD  # git would give up on a signal


def _bisect(clone: Path, good: str, bad: str, step: list[str]) -> str:
    def show(line: str) -> None:
        typer.echo(line, err=True)

    found: list[str] = []
    try:
        git(clone, "bisect", "start", bad, good, on_line=show)
        git(clone, "bisect", "run", *step, on_line=show)
        git(clone, "log", "-1", "--format=%H %s", "refs/bisect/bad", on_line=found.append)
    except ToolError as error:
        raise BuildError(
            "No single commit was found; git's reason is above. If it lists several, "
            "the first bad one is among commits that could not be tested."
        ) from error
    finally:
        git(clone, "bisect", "reset")
    return found[-1]


if __name__ == "__main__":
    typer.run(main)
