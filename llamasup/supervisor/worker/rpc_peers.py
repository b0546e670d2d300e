"""The RPC workers that --rpc names. llama-server names none of them when one fails."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

import psutil

from llamasup.supervisor.worker.diagnosis import Diagnosis

ANSWER_SECONDS = 3


async def trouble(addresses: Sequence[str]) -> Diagnosis | None:
    """Ask only while no llama-server of ours is connected: a worker has one client at a time."""
    found = await asyncio.gather(*map(_trouble, addresses))
    if not any(found):
        return None
    next_step = "Start or restart its `llamasup rpc-worker`, or check its machine and the network."
    return Diagnosis(" and ".join(filter(None, found)), next_step, is_external=True)


def has_lost_a_peer(pid: int, addresses: Sequence[str]) -> bool:
    """Look for a closed connection, which an idle llama-server would not notice."""
    with contextlib.suppress(psutil.Error):
        ports = {int(address.rpartition(":")[2]) for address in addresses}
        return any(
            one.status == psutil.CONN_CLOSE_WAIT and one.raddr and one.raddr.port in ports
            for one in psutil.Process(pid).net_connections("tcp")
        )
    return False


async def _trouble(address: str) -> str | None:
    """A worker that is well hangs up on a client that has nothing to say, in every version."""
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(host, int(port))
            with contextlib.closing(writer):
                writer.write_eof()
                await reader.read(1)
    except TimeoutError:
        return f"the RPC worker {address} does not answer (it is frozen, cut off or has a client)"
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        return f"the RPC worker {address} is down ({os.strerror(number) if number > 0 else error})"
    return None
