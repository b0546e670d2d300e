"""Large models on the first NVIDIA GPU, of which another process holds all but 8 or 12 GiB.

`make test-gpu` runs this, and prints our figures beside nvidia-smi's. Nothing else should use
that GPU meanwhile. With `ARGS=--stand-in` it is a rehearsal on a machine without one.
"""

import json
import os
import signal
import subprocess
import sys

import pytest

from llamasup.binary.backend import Backend
from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import load_pin
from running import CHAT, chat, llamasup
from shaped_model import LARGE
from stand_in_gpus import MIB

pytestmark = pytest.mark.timeout(900)

LOAD_SECONDS = 600
HOLD = """
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemGetInfo_v2(*map(ctypes.byref, (free, total)))
if (spare := free.value - (int(sys.argv[1]) << 20)) > 0:
    assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(spare))
print("held", flush=True)
sys.stdin.read()
"""
FIRST_GPU = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(params=[8192, 12288], ids=["8GiB", "12GiB"])
def card(request, pytestconfig):
    """The variables that select the GPU, and a function that gives the bytes in use on it."""
    if pytestconfig.getoption("--stand-in"):
        cards = request.getfixturevalue("gpus")(request.param)
        yield cards.variables, lambda: sum(cards.use().values())
        return

    def used():
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query)) * MIB

    server = pytestconfig.getoption("--server") or build(
        load_pin(), BuildRequest(Backend.CUDA), print
    )
    argv = [sys.executable, "-c", HOLD, str(request.param)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=os.environ | FIRST_GPU, **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        yield FIRST_GPU | {"LLAMASUP_SERVER": str(server)}, used


def ask(running, name, words=1):
    body = chat(8, model=name) | {"messages": [{"role": "user", "content": "red " * words}]}
    answer = running.http.post(CHAT, json=body, timeout=LOAD_SECONDS)
    assert answer.status_code == 200, answer.text
    return running.models()[name]


@pytest.mark.parametrize("shape", LARGE)
def test_the_measurement_is_what_nvidia_smi_shows(card, shaped, serve, config, shape, capsys):
    (variables, used), text = card, f"models.a.model = '{shaped(shape)}'"
    result = llamasup("check", "--json", config(text), **variables)
    assert result.returncode == 0, result.stderr
    expected, before = json.loads(result.stdout)["models"]["a"]["placement"], used()
    model = ask(serve(text, variables=variables), "a", words=600)
    ours, theirs = expected["memory"]["CUDA0"], used() - before
    with capsys.disabled():
        print(f"\n{shape}: check {ours // MIB} MiB, nvidia-smi {theirs // MIB} MiB; {expected}")
    assert ours == pytest.approx(theirs, rel=0.02, abs=100 * MIB)
    assert len(model["warnings"]) == 1  # None of these fits with its whole context.


def test_a_crash_a_hang_and_a_swap_keep_the_placement(card, shaped, serve):
    text = f"""
        hang-timeout = 20
        models.a.model = '{shaped("dense-8b")}'
        models.b.model = '{shaped("sliding-window-12b")}'
    """
    running = serve(text, variables=card[0])
    first = ask(running, "a")["placement"]
    assert first["layers"] == {"CUDA0": 33}
    for fault in (signal.SIGKILL, signal.SIGSTOP, None):
        if fault:
            running.worker.send_signal(fault)
        else:
            ask(running, "b")
            assert running.models()["a"]["state"] == "unloaded"
        placement = ask(running, "a")["placement"]
        assert (placement["layers"], placement["context"]) == (first["layers"], first["context"])
    assert running.models()["a"]["restarts"] == 2
