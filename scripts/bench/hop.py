"""What each front adds to a request and to a token."""

import operator
import statistics
import time

from bench import wire
from bench.fronts import SLOTS, Bench, Front, one_token, stream
from bench.tables import Table, against, interleaved

# The host's speed changes within a second, so turns are short, and there are more of them.
REQUESTS, REQUEST_ROUNDS = 50, 8
PAIRED_TOKENS, PAIRED_ROUNDS = 32, 4
LOG_SECONDS = 0.03  # by then, a front has read all that its worker logged
SPEED = f"Tokens a second, {SLOTS} streams"


def tiny_model(bench: Bench) -> Table:
    """The tiny model, which exposes the hop"""

    def ask(front: Front) -> dict[str, float]:
        cpu = front.cpu_seconds()
        seconds = wire.ask_each(front.port, [one_token()] * REQUESTS)
        time.sleep(LOG_SECONDS)
        return {
            "median": statistics.median(seconds) * 1e3,
            "mean": statistics.fmean(seconds[1:]) * 1e3,  # the first opens the connection
            "cpu": (front.cpu_seconds() - cpu) / REQUESTS * 1e6,
        }

    def generate(front: Front) -> dict[str, float]:
        return {"cpu": streams(front, 1, 1500)[1] * 1e6, "speed": streams(front, SLOTS, 1000)[0]}

    with bench.side_by_side(bench.tiny) as fronts:
        asked = interleaved(fronts, bench.rounds * REQUEST_ROUNDS, ask)
        made = interleaved(fronts, bench.rounds, generate)
    added = against(asked["median"], "direct", operator.sub)
    return {
        "A request, ms": asked["median"],
        "Added to it, ms": added,
        "The same, of the router's": against(added, "router", operator.truediv),
        "Added to the mean, ms": against(asked["mean"], "direct", operator.sub),
        "Front's CPU a request, µs": _of_the_fronts(asked["cpu"]),
        "Front's CPU a token, 1 stream, µs": _of_the_fronts(made["cpu"]),
        SPEED: made["speed"],
        "The same, % of direct": against(made["speed"], "direct", _percent),
    }


def real_model(bench: Bench) -> Table:
    """SmolLM2-135M, which is what a user feels"""

    def measure(front: Front) -> dict[str, float]:
        speed, cpu = streams(front, SLOTS, 64)
        alone = streams(front, 1, 64)[1]
        latency = requests(front, 10)
        return {"latency": latency * 1e3, "cpu": cpu * 1e6, "alone": alone * 1e6, "speed": speed}

    with bench.side_by_side(bench.real) as fronts:
        table = interleaved(fronts, bench.rounds, measure)
        workers = {"nginx": fronts["direct"]} if "nginx" in fronts else {}
        workers |= {name: fronts[name].behind() for name in ("router", "llamasup")}
        shares = {name: _shares(bench, fronts[name], worker) for name, worker in workers.items()}
    return {
        "A request, ms": table["latency"],
        "Front's CPU a token, 1 stream, µs": _of_the_fronts(table["alone"]),
        f"Front's CPU a token, {SLOTS} streams, µs": _of_the_fronts(table["cpu"]),
        SPEED: table["speed"],
        "The same, % of direct": against(table["speed"], "direct", _percent),
        "The same, % of its own worker's": {name: shares.get(name, []) for name in fronts},
    }


def requests(front: Front, count: int) -> float:
    return statistics.median(wire.ask_each(front.port, [one_token()] * count))


def streams(front: Front, count: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the front's CPU seconds for each."""
    started, cpu = time.perf_counter(), front.cpu_seconds()
    bodies = wire.ask_together(front.port, [stream(tokens)] * count)
    seconds, cpu = time.perf_counter() - started, front.cpu_seconds() - cpu
    made = sum(body.count(b'"content":"') for body in bodies)
    return made / seconds, cpu / made


def _shares(bench: Bench, front: Front, worker: Front) -> list[float]:
    """Two processes differ by more than a front costs, so it is set against the one behind it."""
    speeds = interleaved(
        {"front": front, "worker": worker},
        bench.rounds * PAIRED_ROUNDS,
        lambda one: {"speed": streams(one, SLOTS, PAIRED_TOKENS)[0]},
    )
    return against(speeds["speed"], "worker", _percent)["front"]


def _of_the_fronts(columns: dict[str, list[float]]) -> dict[str, list[float]]:
    return columns | {"direct": []}


def _percent(value: float, base: float) -> float:
    return 100 * value / base
