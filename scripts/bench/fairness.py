"""A short request behind another key's batch, and what fair turns cost that batch."""

import concurrent.futures
import contextlib
import statistics
import time

from bench import wire
from bench.fronts import SLOTS, Bench, Front, one_token
from bench.tables import Table, against, interleaved

LONG_TOKENS = 100
SHORT_EVERY_SECONDS = 0.2
_KEYS = {
    "keys": {
        "batch": {"key": "batch"},
        "low": {"key": "low", "priority": "low"},
        "other": {"key": "other"},
    }
}
Subject = tuple[Front, str]  # and the batch's key


def fairness(bench: Bench) -> Table:
    """Behind another key's batch"""
    with (
        bench.router({"a": bench.tiny}) as router,
        bench.serve({"a": bench.tiny}, _KEYS) as ours,
    ):
        for front in (router, ours):
            wire.until_answered(front.port, wire.with_key(one_token(), "other"))
            front.worker()  # This fails if another server took its port, and answered for it.
        subjects = {
            "router": (router, "batch"),
            "llamasup": (ours, "batch"),
            "llamasup, a low key": (ours, "low"),
        }
        table = interleaved(subjects, bench.rounds, _measure)
    speeds = table["The batch of 400, tokens a second"]
    table["The same, % of the router's"] = against(speeds, "router", lambda a, b: 100 * a / b)
    return table


def _measure(subject: Subject) -> dict[str, float]:
    front, key = subject
    short, long = _request(5, "other"), _request(LONG_TOKENS, key)
    rows = {
        "A short request alone, ms": wire.ask_each(front.port, [short] * 3)[-1] * 1000,
    }
    for count in (40, 400):
        with (
            concurrent.futures.ThreadPoolExecutor() as pool,
            contextlib.closing(wire.Connection(front.port)) as other,
        ):
            began, waits = time.perf_counter(), []
            batch = pool.submit(wire.ask_together, front.port, [long] * count)
            while concurrent.futures.wait([batch], SHORT_EVERY_SECONDS).not_done:
                waits.append(other.ask(short))
            seconds = time.perf_counter() - began
            batch.result()
        # The first one comes while the front is still reading the batch's own requests.
        rows[f"Just after {count} long ones were sent, ms"] = waits[0] * 1000
        rows[f"The median behind those {count}, ms"] = statistics.median(waits) * 1000
    rows["The slowest later one, ms"] = max(waits[1:] or waits) * 1000
    rows["A long one keeps its slot for, ms"] = seconds * (SLOTS - (key == "low")) / count * 1000
    return rows | {"The batch of 400, tokens a second": count * LONG_TOKENS / seconds}


def _request(tokens: int, key: str) -> bytes:
    body = {"model": "a", "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    return wire.with_key(wire.request("/v1/completions", body), key)
