"""Checking a finished answer against its schemas.

A schema can make a validator take for ever, and a thread cannot be stopped. So each check is a
process of its own, which runs schema_checker.py.
"""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llamasup.conversation.dialects.base import encode
from llamasup.conversation.expected import Output
from llamasup.proxy.http.response import HTTPError

CPU_SECONDS = 2
SECONDS = 60  # on a busy machine
_CHECKER = Path(__file__).with_name("schema_checker.py")
_THREADS = ThreadPoolExecutor(4, "schema-check")  # Each waiting check holds a slot of its model.


async def check_outputs(outputs: list[Output]) -> None:
    """The status is no 5xx, since the error quotes the answer, and those are logged."""
    if fault := await asyncio.get_running_loop().run_in_executor(_THREADS, _first_fault, outputs):
        raise HTTPError(422, fault, details={"type": "schema_violation_error"})


def _first_fault(outputs: list[Output]) -> str:
    argv = [sys.executable, "-P", str(_CHECKER), str(CPU_SECONDS)]
    try:
        done = subprocess.run(argv, input=encode(outputs), capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HTTPError(503, f"The answer could not be checked ({error}). Ask again.") from None
    if done.returncode < 0:  # It has met its limit of time or of memory.
        text = f"The answer could not be checked against its schema in {CPU_SECONDS} s and 1 GiB."
        return f"{text} Simplify the schema's patterns and alternatives."
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].partition(":")[0]
        raise HTTPError(500, f"The schema's checker failed ({cause}). Install llamasup again.")
    return done.stdout.decode()
