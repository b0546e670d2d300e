"""Running helper programs, and installing the ones that come from a package index."""

import asyncio
import contextlib
import hashlib
import io
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from llamasup.errors import LlamasupError, quoted
from llamasup.events import Listener, Notice
from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.process import GuardedProcess
from llamasup.system.tasks import ask_in_thread

OUTPUT_BYTES = 1 << 20
TAIL_LINES = 20
LINE_CHARACTERS = 2000
STOP_SECONDS = 5


class ToolError(LlamasupError):
    """A helper program failed. Callers say what that means for their job."""


def run_tool(
    argv: Sequence[str | Path],
    *,
    variables: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> None:
    """Run a program to its end. If it fails, raise with the last lines of its output."""
    name = Path(argv[0]).name
    try:
        process = GuardedProcess(argv, {**os.environ, **(variables or {})})
    except OSError as error:
        raise ToolError(f"{name} could not be run: {error.strerror}") from error
    tail: deque[str] = deque(maxlen=TAIL_LINES)
    with io.TextIOWrapper(process.output, errors="replace") as output:
        try:
            while line := output.readline(LINE_CHARACTERS):
                tail.append(line.rstrip())
                if on_line:
                    on_line(line.rstrip())
            status = process.child.wait()
        finally:
            # Asked first, so that Ninja can stop its compilers and keep its place.
            process.child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.child.wait(STOP_SECONDS)
            process.kill()
            process.child.wait()
    if status != 0:
        raise ToolError(f"{name} exited with status {status}:\n{quoted(tail)}")


async def output_of(argv: Sequence[str], environment: Mapping[str, str], seconds: float) -> str:
    """Run a program, and return the start of its output whatever its exit status."""
    try:
        process = GuardedProcess(argv, environment)
    except OSError as error:
        raise ToolError(f"it could not be run: {error.strerror}") from error

    def read() -> bytes:
        with process.output:
            output: bytes = process.output.read(OUTPUT_BYTES)
        process.child.wait()
        return output

    reading = asyncio.ensure_future(ask_in_thread(read))
    try:
        if not (await asyncio.wait([reading], timeout=seconds))[0]:
            raise ToolError(f"it gave no answer in {seconds:g} s")
        return reading.result().decode(errors="replace")
    finally:
        process.kill()
        reading.cancel()
        await asyncio.wait([reading])


def pip(programs: Path, *arguments: str | Path) -> None:
    """Run the pip of a helper environment. It obeys the user's index and proxy settings."""
    run_tool([programs / "python", "-m", "pip", "--no-input", "--quiet", *arguments])


def helper_environment(name: str, installs: Sequence[Sequence[str]], listener: Listener) -> Path:
    """The programs folder of a cached virtual environment, made by these `pip install`s."""
    recipe = hashlib.sha256(repr((sys.version, installs)).encode()).hexdigest()[:12]
    folder = cache_folder() / "environments" / f"{name}-{recipe}"
    programs, complete = folder / "bin", folder / "complete"
    with exclusive(folder, f"installing {name}", listener):
        if not (complete.exists() and (programs / "python").exists()):
            listener(Notice(f"Installing {name} into {folder}"))
            shutil.rmtree(folder, ignore_errors=True)
            run_tool([sys.executable, "-m", "venv", folder])
            for arguments in installs:
                pip(programs, "install", *arguments)
            complete.touch()
    return programs
