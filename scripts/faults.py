"""A fault that no signal can cause, for the soak and the tests. Linux only."""

import contextlib
import ctypes
import os
import queue
import threading
import time

import psutil

_SEIZE, _INTERRUPT = 0x4206, 0x4207  # ptrace requests


def freeze_inference(pid: int) -> None:
    """Stop a descendant's main thread, which does the inference, and leave its HTTP threads be."""
    outcome: queue.SimpleQueue[int] = queue.SimpleQueue()

    def trace() -> None:
        ptrace = ctypes.CDLL(None, use_errno=True).ptrace
        if ptrace(_SEIZE, pid, None, None) or ptrace(_INTERRUPT, pid, None, None):
            outcome.put(ctypes.get_errno())
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            try:
                _wait_for(process, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
            finally:
                outcome.put(0)
            # It stays stopped while this thread lives, and can be reaped once it has ended.
            _wait_for(process, psutil.STATUS_ZOMBIE)

    threading.Thread(target=trace, daemon=True).start()
    if number := outcome.get():
        raise OSError(number, os.strerror(number))


def _wait_for(process: psutil.Process, *states: str) -> None:
    while process.status() not in states:
        time.sleep(0.01)
