"""A model on two real RPC workers, on loopback."""

import concurrent.futures
import socket
import subprocess

import psutil
import pytest

from running import CHAT, LLAMASUP, chat, free_port, is_gone, llamasup, until


class RpcWorker:
    def __init__(self, log):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._log = log

    def start(self):
        argv = [*LLAMASUP, "rpc-worker", "--port", str(self.port), "--threads", "1"]
        with self._log.open("w") as log:
            self.process = psutil.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self.process.stdout.readline() == f"RPC worker at {self.address}\n", self.log
        self.process.stdout.close()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def server(self):
        return next(one for one in self.process.children() if "--host" in one.cmdline())

    def stop(self):
        server = self.server
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert is_gone(server)


@pytest.fixture
def peers(tmp_path):
    both = [RpcWorker(tmp_path / f"rpc-{number}.log") for number in range(2)]
    for peer in both:
        peer.start()
    yield both
    for peer in both:
        peer.process.kill()
        peer.process.wait()


@pytest.fixture
def split(launch, tiny, peers):
    return launch(tiny, "--rpc", ",".join(peer.address for peer in peers), "--hang-timeout", 2)


def answer(running):
    return running.http.post(CHAT, json=chat(10)).raise_for_status().json()["choices"]


def test_both_hold_a_part_and_a_crash_of_one_loses_no_request(split, peers):
    assert "Device: RPC0, RPC1" in split.stdout
    assert "no authentication" in peers[0].log
    listening = [
        one.laddr.ip for one in peers[0].server.net_connections() if one.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]
    expected = answer(split)
    peers[0].server.kill()
    assert answer(split) == expected
    assert "ggml-rpc-server ended (killed by SIGKILL)" in peers[0].log


def test_a_dead_one_is_named_while_idle_and_the_model_returns_with_it(split, peers):
    expected = answer(split)
    peers[1].stop()
    until(lambda: f"the RPC worker {peers[1].address} is down" in split.stderr)
    assert split.http.get("/health").status_code == 503
    refused = split.http.post(CHAT, json=chat(1))
    assert (refused.status_code, peers[1].address in refused.text) == (503, True)
    assert peers[0].address not in refused.text
    peers[1].start()
    until(lambda: split.http.get("/health").is_success)
    assert answer(split) == expected


def test_a_frozen_one_is_named_and_its_request_is_answered_when_it_thaws(split, peers):
    expected, server = answer(split), peers[0].server
    server.suspend()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        asking = pool.submit(answer, split)
        until(lambda: f"the RPC worker {peers[0].address} does not answer" in split.stderr)
        server.resume()
        assert asking.result() == expected


@pytest.mark.parametrize("more", [[], ["--allow-cpu"]])
def test_an_unreachable_one_is_never_a_silent_local_load(tiny, peers, more):
    absent = f"127.0.0.1:{free_port()}"
    result = llamasup("run", tiny, "--port", 0, "--rpc", f"{peers[0].address},{absent}", *more)
    assert result.returncode == 1
    assert f"the RPC worker {absent} is down (Connection refused)" in result.stderr


def test_models_take_turns_on_a_worker_and_a_reload_swaps(launch, config, peers):
    text = f"[defaults]\nmodel = 'tiny.gguf'\nrpc = '{peers[0].address}'\n[models.a]\n[models.b]\n"
    running = launch(config(text), verb="serve")
    for name in "aab":
        assert running.http.post(CHAT, json=chat(1, model=name)).json()["model"] == name
    config(f"{text}ctx-size = 512")
    assert running.http.post("/llamasup/reload").json()["restarted"] == ["b"]
    assert "two clients at once" in llamasup("check", config(f"{text}replicas = 2")).stderr


def test_a_taken_port_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = llamasup("rpc-worker", "--port", taken.getsockname()[1])
    assert (result.returncode, "already in use" in result.stderr) == (1, True)
