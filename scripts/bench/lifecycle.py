"""Starting, swapping, recovering and doing nothing."""

import contextlib
import operator
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from bench import wire
from bench.fronts import LLAMASUP, Bench, Front, one_token
from bench.tables import Table, against, interleaved

IDLE_SECONDS = 20
Start = Callable[[Path], contextlib.AbstractContextManager[Front]]
_BARE_TYPER = "import typer\ndef main(name: str = 'a') -> None: ...\ntyper.run(main)\n"


def starts(bench: Bench) -> Table:
    """To the first answer, ms"""

    def measure(start: Start) -> dict[str, float]:
        row = {}
        for name, model in (("tiny", bench.tiny), ("SmolLM2", bench.real)):
            began = time.perf_counter()
            with start(model) as front:
                wire.until_answered(front.port, one_token())
                first = row[f"From the start, {name}"] = (time.perf_counter() - began) * 1e3
                row[f"From a crash, {name}"] = _recovery(front) if start == bench.run else first
        return row

    subjects: dict[str, Start] = {"bare start": bench.direct, "llamasup run": bench.run}
    table = interleaved(subjects, bench.rounds, measure)
    for columns in table.values():
        columns["our share"] = against(columns, "bare start", operator.sub)["llamasup run"]
    return table


def swaps(bench: Bench) -> Table:
    """A request for the other of two models, ms"""

    def measure(front: Front) -> dict[str, float]:
        row = {}
        for name in ("tiny", "SmolLM2"):
            seconds = wire.ask_each(front.port, [one_token(f"{name}{end}") for end in "12121"])
            row[name] = sum(seconds[1:]) / 4 * 1e3
        return row

    files = {"tiny": bench.tiny, "SmolLM2": bench.real}
    models = {f"{name}{end}": path for name, path in files.items() for end in "12"}
    with (
        bench.router(models, "--models-max", 1) as router,
        bench.serve(models, {"max-loaded": 1}) as ours,
    ):
        for front in (router, ours):
            wire.until_answered(front.port, one_token("tiny1"))
        return interleaved({"router": router, "llamasup": ours}, bench.rounds, measure)


def help_text(bench: Bench) -> Table:
    """--help"""

    def measure(argv: list[str]) -> dict[str, float]:
        began = time.perf_counter()
        subprocess.run([*argv, "--help"], check=True, capture_output=True)
        return {"ms": (time.perf_counter() - began) * 1e3}

    plain = _BARE_TYPER.replace("typer.run(main)", "app = typer.Typer(rich_markup_mode=None)")
    subjects = {
        "a bare typer program": [sys.executable, "-c", _BARE_TYPER],
        "the same without rich": [sys.executable, "-c", f"{plain}app.command()(main)\napp()"],
        "llamasup": [LLAMASUP],
    }
    return interleaved(subjects, bench.rounds * 3, measure)


def idle(bench: Bench) -> Table:
    """Idle, after 200 requests"""
    with bench.run(bench.tiny) as one, bench.serve({"a": bench.tiny, "b": bench.tiny}) as two:
        fronts = {"llamasup run": one, "llamasup serve": two}
        for front in fronts.values():
            wire.until_answered(front.port, one_token())
            wire.ask_each(front.port, [one_token(name) for name in "ab" * 100])
        before = {name: front.cpu_seconds() for name, front in fronts.items()}
        time.sleep(IDLE_SECONDS)
        return {
            "% of a core": {
                name: [(front.cpu_seconds() - before[name]) / IDLE_SECONDS * 100]
                for name, front in fronts.items()
            },
            "Resident, MiB": {
                name: [psutil.Process(front.pid).memory_info().rss / 2**20]
                for name, front in fronts.items()
            },
        }


def _recovery(front: Front) -> float:
    worker = front.worker()
    began = time.perf_counter()
    worker.kill()
    wire.ask_each(front.port, [one_token()])
    return (time.perf_counter() - began) * 1e3
