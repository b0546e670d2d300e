"""Sharing out the limit on open files, so that clients never take what supervision needs.

A new descriptor always gets the lowest free number. So each use has a number that its descriptors
must stay below, and nothing has to be counted, not even those of a program that embeds us.
"""

import contextlib
import os
import resource

MOST_RESERVED = 64
LOWEST_LIMIT = 48  # Below it, our own descriptors leave none for a client.
SHORTAGE = "llamasup is near its limit on open files (ulimit -n)"


def limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def reserved() -> int:
    """Return how many are kept for workers' starts and probes, the control socket and refusals."""
    return min(MOST_RESERVED, limit() // 4)


def limit_for_requests() -> int:
    """Return the bound for a request's connection to its worker."""
    return limit() - reserved()


def limit_for_clients() -> int:
    """Return the bound for a client's connection. It leaves room to pass requests on."""
    return limit_for_requests() * 7 // 8


def can_open(count: int) -> bool:
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return True
    return False
