"""Our build beside upstream's default one: what it costs, and whether the server is as fast."""

import dataclasses
import os
import resource
from pathlib import Path

from bench import wire
from bench.fronts import Bench, Front, one_token
from bench.tables import Table, against, interleaved
from llamasup.binary.backend import Backend
from llamasup.binary.cmake import WorkFolder
from llamasup.binary.pin import load_pin
from llamasup.binary.recipe import cmake_variables
from llamasup.binary.source import prepare_source
from llamasup.binary.toolchain import BYTES_PER_JOB, find_toolchain, job_count
from llamasup.events import log_event

# But for the chat page, which upstream's default would download.
UPSTREAM = {"CMAKE_BUILD_TYPE": "Release", "LLAMA_USE_PREBUILT_UI": "OFF"}
_TEXT = "The 42 quick brown foxes, naïve as ever, jumped over 日本. "
_SAME = {"temperature": 0, "cache_prompt": False}
_WORK = {
    "A prompt of 20 tokens": ("/completion", {"prompt": _TEXT, "n_predict": 1, **_SAME}),
    "4 tokens": ("/completion", {"prompt": "A", "n_predict": 4, "ignore_eos": True, **_SAME}),
    "Tokenizing 60 kB": ("/tokenize", {"content": _TEXT * 1000}),
    "4 tokens under a grammar": (
        "/completion",
        {"prompt": "A", "n_predict": 4, "grammar": "root ::= ([q-z]+ [0-9] [A-F])+ [!]", **_SAME},
    ),
}
TRIES = 15


def cold_build(bench: Bench) -> Table:
    """A cold build, and the server's CPU time in ms"""
    os.environ["CCACHE_DISABLE"] = "1"
    ours = cmake_variables(load_pin(), Backend.CPU, {})
    costs, binaries = {}, {}
    for name, variables in (("upstream", UPSTREAM), ("llamasup", ours)):
        before = _childrens_cpu()
        binaries[name] = _build(bench.folder / name, variables)
        costs[name] = [_childrens_cpu() - before]
    table = {"Building, CPU seconds": costs} | speeds(bench, binaries)
    for columns in table.values():
        columns["%"] = against(columns, "upstream", lambda a, b: 100 * a / b)["llamasup"]
    return table


def speeds(bench: Bench, binaries: dict[str, Path]) -> Table:
    def measure(binary: Path) -> dict[str, float]:
        # A new process each round, as where its memory happens to lie is worth a few percent.
        with dataclasses.replace(bench, binary=binary).direct(bench.real) as server:
            wire.until_answered(server.port, one_token())
            return {row: _cost(server, wire.request(*work)) for row, work in _WORK.items()}

    return interleaved(binaries, bench.rounds, measure)


def _cost(server: Front, request: bytes) -> float:
    """The least of many short tries, since a busy host only ever adds, and adds far over 2%."""

    def once() -> float:
        before = server.cpu_seconds()
        wire.ask_each(server.port, [request])
        return (server.cpu_seconds() - before) * 1e3

    return min(once() for _ in range(TRIES))


def _build(folder: Path, variables: dict[str, str]) -> Path:
    source = prepare_source(load_pin(), log_event)
    work = WorkFolder(folder, source, find_toolchain(log_event), log_event)
    work.configure(variables, users=())
    return work.compile(job_count(BYTES_PER_JOB[Backend.CPU]))


def _childrens_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
