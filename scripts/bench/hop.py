"""What each front adds to a request and to a token."""

import operator
import statistics
import time

from bench import wire
from bench.fronts import SLOTS, Bench, Front, one_token, stream
from bench.tables import Table, against, interleaved

REQUESTS = 200
LATENCY, SPEED = "A request, ms", f"Tokens a second, {SLOTS} streams"


def tiny_model(bench: Bench) -> Table:
    """The tiny model, which exposes the hop"""

    def measure(front: Front) -> dict[str, float]:
        seconds, cpu = requests(front, REQUESTS)
        return {
            LATENCY: seconds * 1e3,
            "Front's CPU a request, µs": cpu * 1e6,
            "Front's CPU a token, 1 stream, µs": streams(front, 1, 1500)[1] * 1e6,
            SPEED: streams(front, SLOTS, 1000)[0],
        }

    with bench.side_by_side(bench.tiny) as fronts:
        return _compared(interleaved(fronts, bench.rounds, measure))


def real_model(bench: Bench) -> Table:
    """SmolLM2-135M, which is what a user feels"""

    def measure(front: Front) -> dict[str, float]:
        speed, cpu = streams(front, SLOTS, 64)
        return {
            LATENCY: requests(front, 10)[0] * 1e3,
            "Front's CPU a token, µs": cpu * 1e6,
            SPEED: speed,
        }

    with bench.side_by_side(bench.real) as fronts:
        return _compared(interleaved(fronts, bench.rounds, measure))


def requests(front: Front, count: int) -> tuple[float, float]:
    cpu = front.cpu_seconds()
    seconds = statistics.median(wire.ask_each(front.port, [one_token()] * count))
    return seconds, (front.cpu_seconds() - cpu) / count


def streams(front: Front, count: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the front's CPU seconds for each."""
    started, cpu = time.perf_counter(), front.cpu_seconds()
    bodies = wire.ask_together(front.port, [stream(tokens)] * count)
    seconds, cpu = time.perf_counter() - started, front.cpu_seconds() - cpu
    made = sum(body.count(b'"content":"') for body in bodies)
    return made / seconds, cpu / made


def _compared(table: Table) -> Table:
    compared: Table = {}
    for row, columns in table.items():
        compared[row] = columns | ({"direct": []} if row.startswith("Front's") else {})
        if row == LATENCY:
            compared["Added to it, ms"] = against(columns, "direct", operator.sub)
    compared["The same, % of direct"] = against(table[SPEED], "direct", lambda a, b: 100 * a / b)
    return compared
