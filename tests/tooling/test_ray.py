"""llamasup on Ray Serve. The cluster's own tests are in on_a_ray_cluster.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamasup.errors import InputError
from llamasup.integrations.ray.demands import demands_of
from llamasup.plan.config.config import read_config
from prerequisites import require
from ray_cluster import without_a_network


@pytest.mark.alone  # Ray gives up on its own processes when they start slowly.
@pytest.mark.timeout(900)
def test_on_a_cluster_of_two_nodes(server):
    is_possible = shutil.which("unshare") and not subprocess.call(without_a_network("true"))
    require(is_possible, "network namespaces and iproute2")
    inner = Path(__file__).with_name("on_a_ray_cluster.py")
    command = [sys.executable, "-m", "pytest", inner, "--server", server, "-x", "--timeout=300"]
    result = subprocess.run(without_a_network(*command), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:]


def test_what_a_model_needs_is_declared(config):
    def demands(text):
        (entry,) = read_config(config(f"[models.a]\nmodel = 'tiny.gguf'\n{text}")).entries
        return demands_of(entry).options

    small, large = (
        demands(f"threads = 3\nc = {size}")["ray_actor_options"] for size in (256, 16384)
    )
    assert (small["num_cpus"], small["num_gpus"]) == (3, 0)
    assert large["memory"] - small["memory"] > 15 << 20
    assert demands("ngl = 'all'")["ray_actor_options"]["num_gpus"] == 1
    pairs = demands("env = [{CUDA_VISIBLE_DEVICES = '0,1'}, {CUDA_VISIBLE_DEVICES = '2,3'}]")
    assert (pairs["num_replicas"], pairs["ray_actor_options"]["num_gpus"]) == (2, 2)
    with pytest.raises(InputError, match="env differs"):
        demands("env = [{A = 1}, {A = 2}]")


def test_nothing_else_imports_ray():
    program = "import sys, llamasup, llamasup.cli.app; llamasup.serve; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
