"""Telling a hung worker from a slow one.

The patched pin has a heartbeat, which on the CPU moves with every node of a graph. Where the beat
is missing, or has gaps (a projector), the use of CPU time is a sign of life too, but only for so
long: a hung thread may spin. No probe wakes a sleeping server or keeps it awake.
"""

import asyncio
import dataclasses
import errno
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from llamasup.events import Cause
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor import remote
from llamasup.supervisor.worker import LOAD_STALL_SECONDS, Worker

FINE_SECONDS = 60
COARSE_SECONDS = 300  # a sign may come only once a batch
SPINNING_SECONDS = 3600
LONGEST_INTERVAL = 2
WORKING_SHARE = 0.05  # of a core; answering our probes takes far less


@dataclass(frozen=True)
class Sign:
    """What one probe found."""

    counter: object = None  # it changes with progress; None if there was no answer
    resting: bool = False  # nothing is expected of it
    loading: bool = False  # it is at work that gives no sign: a wake, or a cache's save
    computing: bool = False


class Patience:
    """Decides from a series of signs. Time is passed in, so that our own pauses do not count."""

    def __init__(self, timeout: float, *, trust_cpu: bool) -> None:
        self._timeout = timeout
        self._trust_cpu = trust_cpu
        self._counter: object = None
        self._stalled = 0.0  # since the counter moved
        self._silent = 0.0  # since any sign of life

    def is_exhausted(self, sign: Sign, elapsed: float) -> bool:
        if sign.resting or sign.counter not in (None, self._counter):
            self._counter, self._stalled, self._silent = sign.counter, 0, 0
            return False
        self._stalled += elapsed
        working = sign.loading or (self._trust_cpu and sign.computing)
        self._silent = 0 if working else self._silent + elapsed
        longest = LOAD_STALL_SECONDS if sign.loading else SPINNING_SECONDS
        return self._silent >= self._timeout or self._stalled >= max(longest, self._timeout)


def hang_timeout(spec: WorkerSpec) -> float:
    """0 if hangs are not to be looked for."""
    if spec.settings.hang_timeout is not None:
        return spec.settings.hang_timeout
    on_cpu = not (spec.placement.gpus or spec.options.rpc)
    return FINE_SECONDS if on_cpu and _beats_throughout(spec) else COARSE_SECONDS


async def watch_for_a_hang(worker: Worker, is_used: Callable[[], bool]) -> None:
    """Kill the worker once it has hung."""
    timeout = hang_timeout(worker.spec)
    interval = min(timeout / 5, LONGEST_INTERVAL) or LONGEST_INTERVAL
    trust_cpu = not _beats_throughout(worker.spec)
    patience = Patience(timeout, trust_cpu=trust_cpu)
    last, cpu = time.monotonic(), worker.cpu_seconds()
    while True:
        await asyncio.sleep(interval)
        worker.note_out_of_memory_kills()
        if (peers := worker.spec.options.rpc) and remote.has_lost_a_peer(worker.pid, peers):
            worker.condemn("an RPC worker hung up", "See the logs of those that --rpc names.")
            return
        if not timeout:
            continue
        sign = await _probe(worker, is_used(), interval)
        now, cpu_now = time.monotonic(), worker.cpu_seconds() if trust_cpu else cpu
        elapsed = min(now - last, 2 * interval)
        computing = cpu_now - cpu > WORKING_SHARE * elapsed
        last, cpu = now, cpu_now
        sign = dataclasses.replace(sign, computing=computing)
        if patience.is_exhausted(sign, elapsed):
            worker.condemn(
                f"it hung, with no progress for {timeout:g} s",
                "If it was only slow, raise --hang-timeout.",
                Cause.HANG,
            )
            return


async def _probe(worker: Worker, is_used: bool, seconds: float) -> Sign:
    try:
        health = await worker.link.ask_json("/health", seconds)
        if worker.spec.binary.has_heartbeat:
            return Sign(health["heartbeat"], loading=health["waking"] or worker.is_saving)
        # An older server's /metrics may wake it, so it is asked only beside real requests.
        if not is_used:
            return Sign(resting=True)
        text = (await worker.link.ask("/metrics", seconds)).decode()
    except OSError as error:
        # Our own lack of descriptors says nothing of the worker.
        return Sign(resting=error.errno in (errno.EMFILE, errno.ENFILE))
    except (ValueError, KeyError):
        return Sign()
    metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)", text, re.MULTILINE))
    return Sign(
        metrics.get("n_decode_total"), resting=metrics.get("requests_processing", "0") == "0"
    )


def _beats_throughout(spec: WorkerSpec) -> bool:
    return spec.binary.has_heartbeat and not spec.options.mmproj
