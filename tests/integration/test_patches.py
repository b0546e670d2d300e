"""Each patch's test, on the bare binary. `--server STOCK_BUILD` shows them fail without it."""

import contextlib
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
from llamasup.binary.pin import load_pin
from running import is_gone, until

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


@pytest.mark.parametrize("patch", load_pin().patches, ids=lambda patch: patch.name)
def test_each_patch_names_tests_that_exist(patch):
    named = re.findall(
        r"^Test: tests/integration/test_patches.py::(\w+)$", patch.read_text(), re.MULTILINE
    )
    assert named
    assert all(f"def {name}(" in Path(__file__).read_text() for name in named)
