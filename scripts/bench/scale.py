"""llamasup under ten times the load."""

import contextlib
import gc
import multiprocessing
import operator
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from bench import wire
from bench.fronts import Bench, Front, one_token, stream
from bench.tables import Table, against, interleaved

HEALTH_SECONDS = 0.002  # between two looks


def scale(bench: Bench) -> Table:
    """Ten times the load"""

    def measure(subject: tuple[int, Front]) -> dict[str, float]:
        times, front = subject
        streams = [stream(20)] * 50 * times
        padded = {"model": "a", "content": "a", "padding": 'Some "text"\n' * 66_667 * times}
        chat = stream(1, padding=padded["padding"])
        values = {"content": "a", "padding": [1] * 100_000 * times, "model": "a"}
        loads: dict[str, Callable[[], object]] = {
            "50 or 500 open streams": lambda: wire.ask_together(front.port, streams),
            "A body of 1 or 10 MB of text": _asking(front, wire.request("/tokenize", padded), 1),
            "A body of 100,000 or a million numbers": _asking(
                front, wire.request("/tokenize", values), 1
            ),
            "The text in a streamed chat": _asking(front, chat, 1),
            "200 requests among 5 or 50 models": _asking(front, one_token(), 200),
        }
        row = {}
        for name, load in loads.items():
            cpu = front.cpu_seconds()
            load()
            row[f"{name}: our CPU, ms"] = (front.cpu_seconds() - cpu) * 1e3
            with watching_health(front.port) as slowest:
                load()
            row[f"{name}: the slowest /health, ms"] = slowest[0] * 1e3
        return row

    with contextlib.ExitStack() as stack:
        subjects = {}
        for times in (1, 10):
            names = ["a", *(f"m{number}" for number in range(5 * times - 1))]
            front = stack.enter_context(bench.serve(dict.fromkeys(names, bench.tiny)))
            wire.until_answered(front.port, one_token())
            subjects[f"{times} times"] = times, front
        table = interleaved(subjects, bench.rounds, measure)
    for row, columns in table.items():
        growth = against(columns, "1 times", operator.truediv)["10 times"]
        columns["growth"] = growth if "CPU" in row else []
    return table


def _asking(front: Front, request: bytes, count: int) -> Callable[[], object]:
    return lambda: wire.ask_each(front.port, [request] * count)


@contextlib.contextmanager
def watching_health(port: wire.Port) -> Iterator[list[float]]:
    """From a process of its own, so that it does not wait for ours."""
    ours, theirs = multiprocessing.Pipe()
    watcher = multiprocessing.get_context("fork").Process(target=_watch, args=(port, theirs))
    watcher.start()
    slowest: list[float] = []
    try:
        ours.recv()
        yield slowest
        ours.send(None)
        slowest.append(ours.recv())
    finally:
        watcher.kill()
        watcher.join()


def _watch(port: wire.Port, pipe: Connection) -> None:
    gc.disable()  # a pause of our own would count as the server's
    connection, health = wire.Connection(port), wire.request("/health")
    slowest = connection.ask(health)
    pipe.send(None)
    while not pipe.poll():
        slowest = max(slowest, connection.ask(health))
        time.sleep(HEALTH_SECONDS)
    pipe.send(slowest)
