"""Our build beside upstream's default one: what it costs, and whether the server is as fast."""

import concurrent.futures
import functools
import os
import re
import resource
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from bench import wire
from bench.fronts import Bench, free_port, one_token
from bench.tables import Table, against
from llamasup.binary.backend import Backend
from llamasup.binary.build import BINARY_NAME, RPC_SERVER_NAME
from llamasup.binary.cmake import WorkFolder
from llamasup.binary.pin import load_pin
from llamasup.binary.recipe import cmake_variables
from llamasup.binary.source import prepare_source
from llamasup.binary.toolchain import BYTES_PER_JOB, find_toolchain, job_count
from llamasup.events import log_event

# But for the chat page, which upstream's default would download.
UPSTREAM = {"CMAKE_BUILD_TYPE": "Release", "LLAMA_USE_PREBUILT_UI": "OFF"}
BOTH = {"GGML_NATIVE": "OFF", "GGML_CCACHE": "OFF"}  # valgrind knows no AVX-512

_TEXT = "The 42 quick brown foxes, naïve as ever, jumped over 日本. "
_SAME = {"temperature": 0, "cache_prompt": False}
_GRAMMAR = "root ::= ([q-z]+ [0-9] [A-F])+ [!]"
_ON_THE_REAL_MODEL = {
    "A prompt of a line": ("/completion", {"prompt": _TEXT, "n_predict": 1, **_SAME}),
    "8 tokens": ("/completion", {"prompt": "A", "n_predict": 8, "ignore_eos": True, **_SAME}),
    "The same under a grammar": (
        "/completion",
        {"prompt": "A", "n_predict": 8, "grammar": _GRAMMAR, **_SAME},
    ),
    "Tokenizing 60 kB": ("/tokenize", {"content": _TEXT * 1000}),
}
# Here ggml has next to nothing to do, so a change in the code around it shows.
_CHAT = {"messages": [{"role": "user", "content": _TEXT}], "max_tokens": 200, **_SAME}
_ON_THE_TINY_MODEL = {
    "Tiny model: a streamed chat": ("/v1/chat/completions", {**_CHAT, "stream": True}),
    "Tiny model: under a grammar": (
        "/v1/chat/completions",
        {**_CHAT, "grammar": "root ::= [^!]+ [!]"},
    ),
}


def cold_build(bench: Bench) -> Table:
    """A cold build, and millions of instructions in its server"""
    if not shutil.which("callgrind_control"):
        raise SystemExit("This part counts instructions with valgrind. Install it.")
    names = ("upstream", "llamasup")
    prepare_source(load_pin(), log_event)
    # At the same time, so that the machine's moods reach both.
    with concurrent.futures.ProcessPoolExecutor(len(names)) as pool:
        results = list(pool.map(functools.partial(_measure, bench), names))
    table: Table = {
        row: {name: [result[row]] for name, result in zip(names, results, strict=True)}
        for row in results[0]
    }
    for columns in table.values():
        change = against(columns, "upstream", lambda ours, theirs: 100 * (ours / theirs - 1))
        columns["Change, %"] = change["llamasup"]
    return table


def _measure(bench: Bench, name: str) -> dict[str, float]:
    binary, seconds = _build(bench.folder / name)
    counts = _instructions(bench, binary, bench.real, _ON_THE_REAL_MODEL)
    counts |= _instructions(bench, binary, bench.tiny, _ON_THE_TINY_MODEL)
    return {"Building, CPU seconds": seconds} | {row: count / 1e6 for row, count in counts.items()}


def _build(folder: Path) -> tuple[Path, float]:
    """In a process of its own, whose children's CPU time is then the build's."""
    os.environ["CCACHE_DISABLE"] = "1"
    pin, is_ours = load_pin(), folder.name == "llamasup"
    work = WorkFolder(folder, prepare_source(pin, log_event), find_toolchain(log_event), log_event)
    before = _childrens_cpu()
    variables = cmake_variables(pin, Backend.CPU, {}) if is_ours else UPSTREAM
    work.configure(variables | BOTH, users=(), tuned=is_ours)
    jobs = max(job_count(BYTES_PER_JOB[Backend.CPU]) // 2, 1)
    targets = [BINARY_NAME, RPC_SERVER_NAME] if is_ours else [BINARY_NAME]
    return work.compile(jobs, targets) / BINARY_NAME, _childrens_cpu() - before


def _childrens_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _instructions(
    bench: Bench, binary: Path, model: Path, work: Mapping[str, tuple[str, object]]
) -> dict[str, int]:
    """For each request. Unlike times, these can be told apart by 2% on a shared machine."""
    port, counts = free_port(), {}
    dumps = bench.folder / f"{port}.callgrind"
    valgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={dumps}"]
    argv = [*valgrind, binary, "-m", model, "--port", port, "--no-warmup", *bench.words]
    with bench.started(argv, port) as server:
        wire.until_answered(port, one_token())
        for number, (row, request) in enumerate(work.items(), 1):
            wire.ask_each(port, [wire.request(*request)])  # what is done only once is then done
            _control(server.pid, "--zero")
            wire.ask_each(port, [wire.request(*request)])
            _control(server.pid, "--dump")
            dump = Path(f"{dumps}.{number}").read_text(errors="replace")
            counts[row] = int(re.findall(r"^totals: (\d+)", dump, re.MULTILINE)[0])
    return counts


def _control(pid: int, action: str) -> None:
    subprocess.run(["callgrind_control", action, str(pid)], check=True, capture_output=True)
