"""A real Ray cluster of two nodes on this machine, for the tests and the benchmark.

Ray asks the clouds' metadata addresses where it is, even with usage reporting off. So it is only
ever started in a network namespace that has nothing but loopback.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PORT = 8000  # Ray Serve's own; nothing else is in the namespace
SERVE = str(Path(sys.executable).with_name("serve"))
_LOOPBACK_UP = 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"'


def without_a_network(*command: object) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "sh", "-c", _LOOPBACK_UP, "sh", *map(str, command)]


@contextlib.contextmanager
def two_nodes(cpus: int) -> Iterator[Any]:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise RuntimeError("Run this through without_a_network.")
    node = {"num_cpus": cpus, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, as its sockets lie there
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any platform: stay on loopback
            RAY_TMPDIR=folder,
            RAY_AUTH_TOKEN=secrets.token_hex(),  # or it would save one in the home folder
        )
        from ray.cluster_utils import Cluster  # which reads those variables as it is imported

        head = node | {"include_dashboard": False}
        cluster: Any = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.add_node(**node)
            os.environ["RAY_ADDRESS"] = cluster.address
            # Both nodes have one address, so a client could not choose the proxy that survives.
            start = [SERVE, "start", "--proxy-location", "HeadOnly"]
            subprocess.run(start, check=True, stdout=subprocess.DEVNULL)
            yield cluster
        finally:
            cluster.shutdown()


def deploy(config: Path) -> subprocess.CompletedProcess[str]:
    command = [SERVE, "run", "--non-blocking", "llamasup.ray:app", f"config={config}"]
    return subprocess.run(command, capture_output=True, text=True)
