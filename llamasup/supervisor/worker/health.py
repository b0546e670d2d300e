"""Telling a hung or failing worker from a slow one.

The patched pin has a heartbeat, which on the CPU moves with every node of a graph. Where the beat
is missing, or has gaps (a projector), the use of CPU time is a sign of life too, but only for so
long: a hung thread may spin. No probe wakes a sleeping server or keeps it awake.
"""

import asyncio
import dataclasses
import errno
import re
import time
from collections.abc import Callable, Sized
from dataclasses import dataclass

from llamasup.events import Cause
from llamasup.plan.kinds import Kind, kind_of
from llamasup.plan.worker_spec import WorkerSpec
from llamasup.supervisor.worker import rpc_peers
from llamasup.supervisor.worker.diagnosis import Diagnosis
from llamasup.supervisor.worker.pool import Refused
from llamasup.supervisor.worker.process import WorkerProcess

LOAD_STALL_SECONDS = 600  # with neither output nor progress
FINE_SECONDS = 60
COARSE_SECONDS = 300  # a sign may come only once a batch
SPINNING_SECONDS = 3600
LONGEST_INTERVAL = 2
WORKING_SHARE = 0.05  # of a core; answering our probes takes far less
TRIAL_SECONDS = 60  # for our own smallest request

# It matches the message of an error. Vulkan's errors are exceptions, which llama-server catches
# and passes on, as in "decode() failed: vk::Queue::submit: Error...".
COMPUTE_ERROR = re.compile(r"Compute error\.$|[\w() ]+: (?:vk::|ggml_vulkan: )")
_SMALLEST_REQUESTS = {
    Kind.CHAT: ("/completion", b'{"prompt":"a","n_predict":1}'),
    Kind.EMBEDDING: ("/embedding", b'{"content":"a"}'),
    Kind.RERANK: ("/rerank", b'{"query":"a","documents":["a"]}'),
}


@dataclass(frozen=True)
class ProbeResult:
    """What one probe found."""

    counter: object = None  # it changes with progress; None if there was no answer
    resting: bool = False  # nothing is expected of it
    loading: bool = False  # it is at work that gives no sign: a wake, or a cache's save
    computing: bool = False


class HangDetector:
    """Decides from a series of probes. Time is passed in, so that our own pauses do not count."""

    def __init__(self, timeout: float, *, trust_cpu: bool) -> None:
        self._timeout = timeout
        self._trust_cpu = trust_cpu
        self._counter: object = None
        self._stalled = 0.0  # since the counter moved
        self._silent = 0.0  # since any sign of life

    def has_hung(self, probe: ProbeResult, elapsed: float) -> bool:
        if probe.resting or probe.counter not in (None, self._counter):
            self._counter, self._stalled, self._silent = probe.counter, 0, 0
            return False
        self._stalled += elapsed
        working = probe.loading or (self._trust_cpu and probe.computing)
        self._silent = 0 if working else self._silent + elapsed
        longest = LOAD_STALL_SECONDS if probe.loading else SPINNING_SECONDS
        return self._silent >= self._timeout or self._stalled >= max(longest, self._timeout)


def hang_timeout(spec: WorkerSpec, has_heartbeat: bool) -> float:
    """Return 0 if hangs are not to be looked for."""
    if spec.settings.hang_timeout is not None:
        return spec.settings.hang_timeout
    on_cpu = not (spec.offload.gpus or spec.options.rpc)
    return FINE_SECONDS if on_cpu and has_heartbeat and not spec.options.mmproj else COARSE_SECONDS


async def watch(
    process: WorkerProcess, has_heartbeat: bool, leases: Sized, check_files: Callable[[], None]
) -> None:
    """Look at a worker every few seconds, and kill it once it has hung or lost an RPC worker."""
    options, timeout = process.spec.options, hang_timeout(process.spec, has_heartbeat)
    interval = min(timeout / 5, LONGEST_INTERVAL) or LONGEST_INTERVAL
    trust_cpu = not has_heartbeat or bool(options.mmproj)
    detector = HangDetector(timeout, trust_cpu=trust_cpu)
    last, cpu = time.monotonic(), process.cpu_seconds()
    while not process.has_ended:
        await asyncio.sleep(interval)
        process.note_out_of_memory_kills()
        check_files()
        if options.rpc and rpc_peers.has_lost_a_peer(process.pid, options.rpc):
            advice = "See the logs of those that --rpc names."
            process.kill(Diagnosis("an RPC worker hung up", advice))
        if not timeout:
            continue
        probe = await _probe(process, has_heartbeat, len(leases) > 0, interval)
        now, cpu_now = time.monotonic(), process.cpu_seconds() if trust_cpu else cpu
        elapsed = min(now - last, 2 * interval)
        computing = cpu_now - cpu > WORKING_SHARE * elapsed
        last, cpu = now, cpu_now
        if detector.has_hung(dataclasses.replace(probe, computing=computing), elapsed):
            cause = f"it hung, with no progress for {timeout:g} s"
            advice = "If it was only slow, raise --hang-timeout."
            process.kill(Diagnosis(cause, advice, kind=Cause.HANG))


async def fails_to_compute(process: WorkerProcess) -> bool:
    """Try the smallest request. After one failed GPU command, a worker can fail all later ones."""
    path, body = _SMALLEST_REQUESTS[kind_of(process.spec.options)]
    try:
        await process.pool.request(path, TRIAL_SECONDS, body)
    except Refused as error:
        return COMPUTE_ERROR.match(error.message) is not None
    except OSError:
        await process.death()  # If this request killed it, the caller is to see that it has ended.
    return False


async def _probe(
    process: WorkerProcess, has_heartbeat: bool, is_used: bool, seconds: float
) -> ProbeResult:
    try:
        health = await process.pool.request_json("/health", seconds)
        if has_heartbeat:
            return ProbeResult(health["heartbeat"], loading=health["waking"] or process.is_saving)
        # An older server's /metrics may wake it, so it is asked only beside real requests.
        if not is_used:
            return ProbeResult(resting=True)
        text = (await process.pool.request("/metrics", seconds)).decode()
    except OSError as error:
        # Our own lack of descriptors says nothing of the worker.
        return ProbeResult(resting=error.errno in (errno.EMFILE, errno.ENFILE))
    except (ValueError, KeyError):
        return ProbeResult()
    metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)", text, re.MULTILINE))
    is_idle = metrics.get("requests_processing", "0") == "0"
    return ProbeResult(metrics.get("n_decode_total"), resting=is_idle)
