"""Configuring and compiling, in a work folder that an interrupted build resumes from."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from llamasup.binary.pin import VENDOR_BUILD
from llamasup.binary.toolchain import Toolchain
from llamasup.errors import BuildError, InputError
from llamasup.events import Level, Listener, Notice, Progress
from llamasup.system.tools import ToolError, run_tool

TUNING = VENDOR_BUILD / "tuning.cmake"


class WorkFolder:
    def __init__(self, folder: Path, source: Path, tools: Toolchain, listener: Listener) -> None:
        self.folder = folder
        self._source = source
        self._tools = tools
        self._listener = listener

    def configure(
        self, variables: dict[str, str], users: Collection[str], *, tuned: bool = False
    ) -> None:
        """Configure, once. `users` names the variables that must not go unused."""
        configured = self.folder / "configured"
        if configured.exists():
            self._listener(Notice("Going on from the last build's objects"))
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        if tuned:  # a copy, as another installation of ours may be the one to resume
            script = shutil.copy(TUNING, self.folder)
            variables = {"CMAKE_PROJECT_llama.cpp_INCLUDE": str(script)} | variables
        lines: list[str] = []
        command: list[str | Path] = [self._tools.cmake, "-S", self._source, "-B", self.folder]
        command += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={self._tools.ninja}"]
        command += [f"-D{name}={value}" for name, value in variables.items()]
        self._run("Configuring", command, lines.append)
        if ignored := self._unused(users, "\n".join(lines)):
            shutil.rmtree(self.folder)
            advice = "is not used by this build of llama.cpp. Check its spelling, or leave it out."
            raise InputError(*(f"-D{name} {advice}" for name in ignored))
        configured.touch()

    def compile(self, jobs: int, targets: Sequence[str]) -> Path:
        """Make those of the targets that this configuration has, and return their folder."""
        failed: list[str] = []

        def report(line: str) -> None:
            if line.startswith("FAILED: "):
                failed.append(line)
            if step := re.match(r"\[(\d+)/(\d+)\]", line):
                self._listener(Progress("Compiling", int(step[1]) / int(step[2])))

        command: list[str | Path] = [self._tools.ninja, "-C", self.folder, f"-j{jobs}"]
        plan = (self.folder / "build.ninja").read_text(errors="replace")
        command += [name for name in targets if f"\nbuild {name}:" in plan]
        try:
            self._run("Compiling", command, report)
        except BuildError:
            # Names may clash on another system or commit, and a large unit takes more memory.
            if not any("unity_merged_" in line for line in failed):
                raise
            text = "Some files did not compile together, so each is compiled alone"
            self._listener(Notice(text, Level.WARNING))
            apart: list[str | Path] = [self._tools.cmake, "-DLLAMASUP_MERGE=OFF", self.folder]
            self._run("Configuring", apart, report)
            self._run("Compiling", command, report)
        return self.folder / "bin"

    def cache(self) -> dict[str, str]:
        """The variables as CMake ended up with them."""
        text = (self.folder / "CMakeCache.txt").read_text(errors="replace")
        return dict(re.findall(r"^(\w+):[A-Z]+=(.*)$", text, re.MULTILINE))

    def _unused(self, names: Collection[str], output: str) -> list[str]:
        reported = output.partition("variables were not used by the project")[2].split()
        # ggml copies every GGML_* variable into a config file, so CMake reports none of those.
        scripts = [*self._source.rglob("CMakeLists.txt"), *self._source.rglob("*.cmake")]
        known = {
            name
            for script in scripts
            for name in re.findall(r"GGML_\w+", script.read_text(errors="replace"))
        }
        return [
            name
            for name in names
            if name in reported or (name.startswith("GGML_") and name not in known)
        ]

    def _run(
        self, step: str, command: Sequence[str | Path], on_line: Callable[[str], None]
    ) -> None:
        variables = {
            "NINJA_STATUS": "[%f/%t] ",
            # Upstream uses ccache where it finds it; relative paths let other folders hit too.
            "CCACHE_BASEDIR": os.path.commonpath([self._source, self.folder]),
            # Upstream asks git for its commit, and must not be told that of an enclosing repo.
            "GIT_CEILING_DIRECTORIES": str(self._source.parent),
        }
        log_path = self.folder / "build.log"
        with log_path.open("a", buffering=1) as log:

            def record(line: str) -> None:
                print(line, file=log)
                on_line(line)

            try:
                run_tool(command, variables=variables, on_line=record)
            except ToolError as error:
                raise BuildError(
                    f"{step} failed; {error}\nThe whole output is in {log_path}. Mend the cause "
                    "and run the command again; if a compiler was killed, lower --jobs."
                ) from error
