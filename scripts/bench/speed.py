"""Plain speed: one client with nothing to reuse, and two workloads after `llamasup tune`."""

import contextlib
import itertools
import operator
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import tomlkit

from bench import chat, texts, wire
from bench.contenders import BARE, OURS
from bench.fronts import LLAMASUP, Front, free_port, one_token
from bench.tables import Table, against, interleaved
from bench.workload import Workload, progress

PROMPT_TOKENS, ANSWER_TOKENS = 200, 24
FILE_TOKENS = 160
CLIENTS = 16
TUNED = "llamasup, tuned"
SPEED = "Output tokens a second"
Measure = Callable[[wire.Port, int], Mapping[str, float]]  # at that port, with that seed


def alone(workload: Workload) -> Table:
    """One client, with nothing to reuse"""

    def measure(port: wire.Port, seed: int) -> dict[str, float]:
        request = chat.request("a", workload.opening(seed, PROMPT_TOKENS), ANSWER_TOKENS)
        began = time.perf_counter()
        answer = chat.ask(port, request)
        return {
            "Prompt tokens": answer.prompt_tokens,
            "Output tokens": answer.tokens,
            "The whole request, s": answer.last_at - began,
        }

    with _loaded(workload) as ports:
        table = _in_turns(ports, workload.bench.rounds, measure)
    seconds = table["The whole request, s"]
    table["The same, % of the bare server's"] = against(seconds, BARE, lambda a, b: 100 * a / b)
    return table


def rewrite(workload: Workload) -> Table:
    """Rewriting a file with a small edit"""

    def measure(port: wire.Port, seed: int) -> dict[str, float]:
        source = texts.source_file(seed)
        answer = chat.ask(port, chat.request("a", texts.edit(source), FILE_TOKENS))
        lines = [line for line in answer.text.splitlines() if line]
        copied = len(set(lines) & set(source.splitlines()))
        return {
            "Output lines that are the file's, %": 100 * copied / max(len(lines), 1),
            SPEED: (answer.tokens - 1) / (answer.last_at - answer.first_at),
        }

    return _before_and_after(workload, 1, measure)


def crowd(workload: Workload) -> Table:
    """16 clients at once"""

    def measure(port: wire.Port, seed: int) -> dict[str, float]:
        seeds = range(seed * CLIENTS, (seed + 1) * CLIENTS)
        requests = [chat.request("a", texts.short_order(one), ANSWER_TOKENS) for one in seeds]
        began = time.perf_counter()
        bodies = wire.ask_together(port, requests)
        seconds = time.perf_counter() - began
        tokens = sum(chat.usage(body)["completion_tokens"] for body in bodies)
        return {"Output tokens": tokens, SPEED: tokens / seconds}

    return _before_and_after(workload, CLIENTS, measure)


def _before_and_after(workload: Workload, clients: int, measure: Measure) -> Table:
    rounds = max(workload.bench.rounds // 2, 1)
    with _tuned(workload, clients) as tuned, _loaded(workload) as ports:
        wire.until_answered(tuned.port, one_token())
        table = _in_turns(ports | {TUNED: tuned.port}, rounds, measure)
    return table | {"The same, of the defaults'": against(table[SPEED], OURS, operator.truediv)}


def _tuned(workload: Workload, clients: int) -> contextlib.AbstractContextManager[Front]:
    bench = workload.bench
    config = bench.folder / f"tuned-for-{clients}.toml"
    config.write_text(tomlkit.dumps({"models": {"a": {"model": str(bench.real)}}}))
    options = ["--clients", clients, "--minutes", workload.tune_minutes, "--write", config]
    subprocess.run(
        list(map(str, [LLAMASUP, "tune", "a", *options])),
        stdout=sys.stderr,
        check=True,
        timeout=workload.tune_minutes * 60 + wire.PATIENCE_SECONDS,
    )
    port = free_port()
    return bench.started([LLAMASUP, "serve", config, "--port", port], port)


@contextlib.contextmanager
def _loaded(workload: Workload) -> Iterator[dict[str, wire.Port]]:
    with contextlib.ExitStack() as stack:
        ports = {}
        for name, start in workload.contenders({"a": workload.bench.real}).items():
            ports[name] = stack.enter_context(start).port("a")
            wire.until_answered(ports[name], one_token())
        yield ports


def _in_turns(ports: Mapping[str, wire.Port], rounds: int, measure: Measure) -> Table:
    """All get the same prompt in a round, and none gets one twice, which a cache would answer."""
    seeds = {name: itertools.count() for name in ports}

    def take_turn(name: str) -> Mapping[str, float]:
        progress(f"{name}, round {(seed := next(seeds[name])) + 1} of {rounds}")
        return measure(ports[name], seed)

    return interleaved({name: name for name in ports}, rounds, take_turn, warm_up=False)
