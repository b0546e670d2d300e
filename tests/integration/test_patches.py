"""Each patch's test, on the bare binary. `--server STOCK_BUILD` shows them fail without it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest

from faults import freeze_inference
from llamasup.binary.devices import parse_devices
from llamasup.binary.pin import load_pin
from running import is_gone, until
from tiny_model import write_tiny_projector

STOP_SECONDS = 10


@contextlib.contextmanager
def bare_server(server, model, *arguments):
    """Yields as soon as the server says that it listens."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/server.sock"
        argv = [server, "-m", model, "-t", "1", "--host", socket, *arguments]
        transport = httpx.HTTPTransport(uds=socket)
        with (
            httpx.Client(transport=transport, base_url="http://localhost", timeout=30) as http,
            subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process,
        ):
            try:
                read_until(process, "listening on")
                yield process, http
            finally:
                process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stderr)


def test_no_config_file_is_read(server, tmp_path):
    # One call reads both files, and a test may not write to /etc.
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("ctx-size = nonsense\n")
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}
    assert subprocess.run([server, "--help"], env=environment, capture_output=True).returncode == 0
    assert b"/etc/llama.cpp/config.ini" not in server.read_bytes()


def test_a_stop_during_a_wake_is_obeyed(server, tiny):
    # A large cache makes the wake long enough for the signal to land inside it.
    with bare_server(server, tiny, "--sleep-idle-seconds", "1", "-np", "8", "-c", "256000") as (
        process,
        http,
    ):
        until(lambda: http.get("/props").json()["is_sleeping"])

        def wake():
            with contextlib.suppress(httpx.HTTPError):
                http.post("/tokenize", json={"content": "a"}, headers={"connection": "close"})

        threading.Thread(target=wake, daemon=True).start()
        read_until(process, "exiting sleeping state")
        process.terminate()
        assert process.wait(STOP_SECONDS) == 0


@pytest.fixture
def one_core():
    """On a shared core, the reader of a log line can run before its writer goes on."""
    if sys.platform != "linux":
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    yield
    os.sched_setaffinity(0, cores)


def test_a_stop_right_after_the_load_is_obeyed(server, tiny, one_core):
    for _ in range(20):  # it is a race
        with bare_server(server, tiny, "-c", "256") as (process, _):
            process.terminate()
            assert process.wait(STOP_SECONDS) == 0


def test_a_truncated_slot_file_is_refused(server, tiny, tmp_path):
    with bare_server(server, tiny, "-np", "1", "--slot-save-path", tmp_path) as (_, http):
        http.post("/completion", json={"prompt": "a" * 200, "n_predict": 1}).raise_for_status()
        http.post("/slots/0?action=save", json={"filename": "whole"}).raise_for_status()
        shutil.copy(tmp_path / "whole", tmp_path / "cut")
        os.truncate(tmp_path / "cut", (tmp_path / "whole").stat().st_size - 100)
        assert http.post("/slots/0?action=restore", json={"filename": "cut"}).status_code == 400
        assert http.post("/slots/0?action=restore", json={"filename": "whole"}).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="it needs ptrace")
def test_the_heartbeat_stops_only_with_the_inference_thread(server, tiny):
    with bare_server(server, tiny, "-b", "32768") as (process, http):

        def beat():
            return http.get("/health").json()["heartbeat"]

        def prompt():
            with contextlib.suppress(httpx.HTTPError):
                http.post("/completion", json={"prompt": "a" * 30000, "n_predict": 1})

        idle = beat()
        until(lambda: beat() > idle)
        threading.Thread(target=prompt, daemon=True).start()
        until(lambda: beat() > idle + 100)  # all within one batch
        freeze_inference(process.pid)
        try:
            frozen = beat()
            time.sleep(1)
            assert beat() == frozen
        finally:
            # We are its tracer too, so Popen would take the stop for an exit and not kill it.
            os.kill(process.pid, signal.SIGKILL)
            until(lambda: is_gone(psutil.Process(process.pid)))


def dry_run(server, *arguments, **variables):
    role = {"LLAMA_SERVER_ROUTER_PORT": "1", "LLAMA_SERVER_CHILD_ROLE": "measure"}
    output = subprocess.check_output(
        [server, *arguments], env=os.environ | role | variables, text=True
    )
    return json.loads(output.partition("cmd_child_to_router:state:")[2])["payload"]


def test_the_dry_run_reports_what_a_loaded_server_does(server, tiny, tmp_path):
    def total(report):
        return sum(row["model"] + row["context"] + row["compute"] for row in report["devices"])

    words = ["--mmproj", write_tiny_projector(tmp_path / "eyes.gguf"), "-md", tiny, "-c", "512"]
    words += ["--spec-type", "draft-simple"]
    dry = dry_run(server, "-m", tiny, *words, LLAMA_SERVER_MEASURE_PLACEMENT="1")["placement"]
    with bare_server(server, tiny, *words) as (_, http), http.stream("GET", "/models/sse") as feed:
        loaded = json.loads(next(feed.iter_lines()).removeprefix("data: "))["data"]["placement"]
    assert {row["part"] for row in dry["devices"]} == {"model", "draft", "projector"}
    assert dry["layers"] == ["CPU"] * 3
    assert loaded | {"devices": []} == dry | {"devices": []}
    assert total(loaded) == pytest.approx(total(dry), rel=0.01)


def test_upstreams_dry_run_keeps_its_contract(server, tiny):
    """This is what llamasup reads from a binary without the patch. It is a private protocol."""
    payload = dry_run(server, "-m", tiny, "-c", "512", "--fit", "off")
    (host,) = payload["max"]["devices"]
    assert (payload["n_ctx_train"], payload["max"]["n_ctx"], host["kind"]) == (32768, 512, "host")
    assert host["context"] == 512 * 1024 and host["model"] > 0 and host["compute"] > 0
    assert "max" not in dry_run(server, "-m", "missing.gguf")


def test_devices_are_listed_with_their_bus_ids(server, gpus):
    variables = gpus(1000, 2000).variables | {"CUDA_VISIBLE_DEVICES": "1"}
    listing = subprocess.check_output(
        [server, "--list-devices"], env=os.environ | variables, text=True
    )
    assert [(gpu.name, gpu.bus_id) for gpu in parse_devices(listing)] == [("CUDA0", "0000:01:00.0")]


def test_an_abort_keeps_the_last_log_lines(server, tiny, gpus, tmp_path):
    cards = gpus(4000)
    cards.abort_with("CUDA error: the reason")
    variables = os.environ | cards.variables | {"GGML_NO_BACKTRACE": "1"}
    for attempt in range(10):  # The stock build loses the line about every other time.
        argv = [server, "-m", tiny, "--host", f"{attempt}.sock"]
        result = subprocess.run(argv, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert "E CUDA error: the reason" in result.stderr


@pytest.mark.parametrize("patch", load_pin().patches, ids=lambda patch: patch.name)
def test_each_patch_names_tests_that_exist(patch):
    named = re.findall(
        r"^Test: tests/integration/test_patches.py::(\w+)$", patch.read_text(), re.MULTILINE
    )
    assert named
    assert all(f"def {name}(" in Path(__file__).read_text() for name in named)
