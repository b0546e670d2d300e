"""Checking a finished answer against its schemas.

A schema can make a validator take for ever, and a thread cannot be stopped. So each check is a
process of its own, which runs schema_checker.py.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from llamasup.conversation.dialects.base import encode
from llamasup.conversation.promises import Claim
from llamasup.proxy.http.response import HTTPError

CPU_SECONDS = 2
SECONDS = 60  # on a busy machine
_CHECKER = Path(__file__).with_name("schema_checker.py")


async def check_claims(claims: list[Claim]) -> None:
    """The status is no 5xx, since the error quotes the answer, and those are logged."""
    if fault := await asyncio.to_thread(_first_fault, claims):
        raise HTTPError(422, fault, details={"type": "schema_violation_error"})


def _first_fault(claims: list[Claim]) -> str:
    argv = [sys.executable, "-P", str(_CHECKER), str(CPU_SECONDS)]
    try:
        done = subprocess.run(argv, input=encode(claims), capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HTTPError(503, f"The answer could not be checked ({error}). Ask again.") from None
    if done.returncode:
        text = f"The answer could not be checked against its schema in {CPU_SECONDS} s."
        return f"{text} Simplify the schema's patterns and alternatives."
    return done.stdout.decode()
