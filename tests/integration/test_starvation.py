"""One model or one client holds up the others for no more than a short time."""

import contextlib
import resource
import socket
import sys

import httpx
import psutil
import pytest

from running import CHAT, ENDLESS, LLAMASUP, chat, llamasup, send, until

UNREAD = chat(ENDLESS, stream=True, logprobs=True, top_logprobs=100)  # far beyond all buffers


@pytest.fixture
def clients():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def stuck(held, tmp_path):
    """A config in which the load of the model `stuck` never ends."""
    (tmp_path / "hold-this").touch()
    return f"""
        defaults = {{ model = "tiny.gguf", server = "{held}", ctx-size = 1024 }}
        models.stuck = {{ env = {{ HOLD = "-this" }} }}
        models.well = {{}}
    """


def test_a_crowd_at_one_stuck_load_locks_nobody_out(serve, config, stuck, clients, tmp_path):
    control = tmp_path / "control.sock"
    running = serve(stuck, "--control-socket", control)
    for _ in range(1100):
        clients.enter_context(send(running, chat(1, model="stuck")))
    until(lambda: running.models()["stuck"]["waiting"] == 1000)
    assert running.http.post(CHAT, json=chat(1, model="well")).status_code == 200
    assert llamasup("unload", "well", "--url", control).returncode == 0
    assert llamasup("unload", "stuck", "--url", control).returncode == 0
    config(stuck.replace("-this", "-nothing"))
    assert llamasup("reload", "--url", control).returncode == 0
    until(lambda: running.models()["stuck"]["state"] == "ready")


def test_a_stuck_load_gives_its_memory_to_a_model_that_waits(serve, stuck, pool):
    running = serve(f"max-loaded = 1\nmax-wait = 0\n{stuck}")
    first = pool.submit(running.http.post, CHAT, json=chat(1, model="stuck"))
    until(lambda: running.models()["stuck"]["workers"])
    assert running.http.post(CHAT, json=chat(1, model="well")).status_code == 200
    assert "no progress" in first.result().json()["error"]["message"]


def test_a_client_that_reads_nothing_does_not_hold_up_a_swap(serve):
    running = serve("max-loaded=1\nmax-wait=0\ndefaults.model='tiny.gguf'\n[models.a]\n[models.b]")
    with running.http.stream("POST", CHAT, json=UNREAD | {"model": "a"}) as response:
        assert running.http.post(CHAT, json=chat(1, model="b")).status_code == 200
        assert b"read nothing" in response.read()[-300:]


def test_requests_beyond_the_slots_count_as_waiting(launch, tiny, clients, pool):
    def waited():
        lines = running.http.get("/metrics").text.splitlines()
        return [one.split()[1] for one in lines if one.startswith("llamasup_wait_seconds_bucket")]

    running = launch(tiny, "-np", "4", "-c", "128k")
    four = [clients.enter_context(send(running, chat(ENDLESS))) for _ in range(4)]
    until(lambda: running.busy_slots() == 4)
    fifth = pool.submit(running.http.post, CHAT, json=chat(1))
    until(lambda: running.model()["running"] + running.model()["waiting"] == 5)
    assert (running.model()["running"], running.model()["waiting"]) == (4, 1)
    assert 'llamasup_requests_waiting{model="tiny"} 1.0' in running.http.get("/metrics").text
    with pytest.raises(TimeoutError):
        fifth.result(0.3)
    four[0].close()
    assert fifth.result().status_code == 200
    buckets = waited()
    assert float(buckets[-1]) - float(buckets[4]) >= 1  # over 0.25 s


@pytest.fixture
def short_of_files(launch, tiny):
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *LLAMASUP]
    return launch(tiny, "--hang-timeout", "0", command=limited)


def test_short_of_descriptors_clients_are_refused_and_a_restart_works(short_of_files, clients):
    running = short_of_files
    worker = running.worker
    worker.suspend()
    sockets = [clients.enter_context(send(running, chat(1))) for _ in range(400)]
    last = httpx.post(running.url + CHAT, json=chat(1), timeout=60, trust_env=False)
    assert (last.status_code, "ulimit -n" in last.text) == (503, True)
    worker.kill()
    assert {one.recv(12) for one in sockets} == {b"HTTP/1.1 200", b"HTTP/1.1 503"}
    clients.close()
    until(lambda: running.http.post(CHAT, json=chat(1)).is_success)


def test_connections_that_send_nothing_lock_nobody_out(short_of_files, clients):
    def is_served():
        with httpx.Client(trust_env=False, timeout=30) as http:
            return http.post(short_of_files.url + CHAT, json=chat(1)).is_success

    for _ in range(300):
        address = ("127.0.0.1", short_of_files.http.base_url.port)
        clients.enter_context(socket.create_connection(address))
    until(is_served, seconds=30)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limit")
def test_a_restart_waits_for_descriptors_instead_of_giving_up(launch, tiny):
    running = launch(tiny)
    supervisor, worker = psutil.Process(running.process.pid), running.worker
    limits = supervisor.rlimit(psutil.RLIMIT_NOFILE)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    worker.kill()
    until(lambda: "open files" in running.stderr)
    with pytest.raises(psutil.TimeoutExpired):
        supervisor.wait(5)  # longer than all the retries of a start that fails
    supervisor.rlimit(psutil.RLIMIT_NOFILE, limits)
    until(lambda: running.http.get("/health").is_success)


def test_a_low_limit_on_open_files_serves_and_one_too_low_is_named(launch, tiny):
    def limited(count):
        return ["sh", "-c", f'ulimit -n {count} && exec "$@"', "sh", *LLAMASUP]

    assert launch(tiny, command=limited(48)).http.post(CHAT, json=chat(1)).status_code == 200
    refused = launch(tiny, command=limited(30), wait=False)
    assert (refused.wait(), "ulimit -n" in refused.stderr) == (1, True)
