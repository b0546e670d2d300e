"""Noticing that something else is using the machine, which would bend the measurements."""

from collections.abc import Iterator

import psutil

from llamasup.binary.build import BINARY_NAME

SAMPLE_SECONDS = 0.5
BUSY_SHARE = 0.2  # of all cores
PROCESSES_SHOWN = 3


def load_warnings() -> Iterator[str]:
    processes = psutil.process_iter(["name"])
    if servers := [str(one.pid) for one in processes if one.info["name"] == BINARY_NAME]:
        yield (
            f"Another llama-server is running (process {', '.join(servers[:PROCESSES_SHOWN])}). "
            "Its memory counts as taken, and its requests will disturb the timings. Stop it, or "
            "use `llamasup unload`, and tune again."
        )
    if (share := psutil.cpu_percent(SAMPLE_SECONDS) / 100) >= BUSY_SHARE:
        yield (
            f"Other programs are using {share:.0%} of the CPU. That hides small gains, and favours "
            "fewer threads. For options that suit a quiet machine, tune when it is quiet."
        )
