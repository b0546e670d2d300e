"""Turning events into text, as llama-server's log options ask."""

import json
import sys
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from llamasup.cli.outlet import Outlet
from llamasup.errors import InputError
from llamasup.events import Event, Level, Notice, Progress, WorkerLine

if TYPE_CHECKING:
    from llamasup.options.model import Options

BAR_WIDTH = 30
_COLOURS = {Level.ERROR: "\033[31m", Level.WARNING: "\033[33m"}
_RESET = "\033[0m"
_CLEAR_LINE = "\r\033[K"


@dataclass(frozen=True)
class _Style:
    ours: int = Level.INFO
    workers: int = Level.WARNING  # its other lines are many, and mostly about single requests
    jsonl: bool = False
    colours: bool = False
    prefix: bool = True
    timestamps: bool = False


class Console:
    """A `Listener`. Results go to stdout; all else goes to stderr, and to the log file."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._style = _Style(colours=self._terminal)
        self._stdout, self._stderr = Outlet(1), Outlet(2)
        self._file: Outlet | None = None
        self._shown: tuple[str, int] | None = None  # the last progress step

    def configure(self, options: "Options") -> None:
        level = sys.maxsize if options.verbose else options.verbosity
        if options.log_disable:
            level = 0
        colours = options.log_colors or "auto"
        self._style = _Style(
            ours=max(Level.ERROR, Level.INFO if level is None else level),  # an exit says why
            workers=Level.WARNING if level is None else level,
            jsonl=bool(options.log_jsonl),
            colours=not options.log_jsonl
            and (self._terminal if colours == "auto" else colours == "on"),
            prefix=options.log_prefix is not False,
            timestamps=bool(options.log_timestamps),
        )
        if options.log_file:
            try:
                self._file = Outlet.appending(options.log_file)
            except OSError as error:
                raise InputError(
                    f"--log-file {options.log_file} cannot be written: {error.strerror}. "
                    "Choose another path."
                ) from error

    def __call__(self, event: Event) -> None:
        match event:
            case Notice(text, level) if level <= self._style.ours:
                self._log("llamasup", level, text)
            case WorkerLine(text, level) if level <= self._style.workers:
                self._log("llama-server", level, text)
            case Progress() if self._style.ours >= Level.INFO:
                self._progress(event)

    def result(self, text: str) -> None:
        self._stdout.write(f"{text}\n")
        if self._file:
            self._file.write(self._format("llamasup", Level.INFO, text) + "\n")

    def close(self) -> None:
        for outlet in (self._stdout, self._stderr, self._file):
            if outlet:
                outlet.close()

    def _progress(self, progress: Progress) -> None:
        redraw = self._terminal and not self._style.jsonl
        percent = int(progress.fraction * 100)
        step = (progress.task, percent if redraw else percent // 10)
        if step == self._shown:
            return
        self._shown = step
        if redraw:
            bar = ("#" * int(progress.fraction * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
            line = f"{progress.task} [{bar}] {percent}%" if percent < 100 else ""
            self._stderr.write(_CLEAR_LINE + line)
        else:
            self._log("llamasup", Level.INFO, f"{progress.task}: {percent}%")

    def _log(self, source: str, level: Level, text: str) -> None:
        line = self._format(source, level, text)
        if self._file:
            self._file.write(f"{line}\n")
        if self._style.colours and level in _COLOURS:
            line = f"{_COLOURS[level]}{line}{_RESET}"
        self._stderr.write(f"{_CLEAR_LINE if self._terminal else ''}{line}\n")

    def _format(self, source: str, level: Level, text: str) -> str:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        if self._style.jsonl:
            return json.dumps(
                {"time": now, "level": level.name.lower(), "source": source, "msg": text}
            )
        parts = [now] if self._style.timestamps else []
        if self._style.prefix and source != "llamasup":
            parts.append(f"{source}:")
        if self._style.prefix and level < Level.INFO:
            parts.append(f"{level.name.lower()}:")
        return " ".join([*parts, text])
