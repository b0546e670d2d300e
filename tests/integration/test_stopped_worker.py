"""A worker that someone sends SIGTERM costs no request, just as one that is killed."""

import socket

import pytest

from other_servers import older_server
from running import is_gone, until

TOKENS = 600  # With their probabilities, they are more than the sockets hold.


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


@pytest.mark.parametrize("build", ["pin", "b9222"])
def test_a_stream_that_it_cuts_long_before_it_exits_is_completed(launch, tiny, server, build):
    binary = server if build == "pin" else older_server(build)
    running = launch(tiny, "-c", 4096, "--hang-timeout", 0, "--server", binary)
    worker, path = running.worker, running.worker_socket
    body = {"prompt": "a", "n_predict": TOKENS, "n_probs": 250, "temperature": 0, "stream": True}
    with socket.socket(socket.AF_UNIX) as unfinished:
        unfinished.connect(path)
        unfinished.sendall(b"GET /health HTTP/1.1\r\n")  # The worker waits for the rest.
        with running.http.stream("POST", "/completion", json=body) as response:
            until(lambda: not running.busy_slots())
            worker.terminate()
            until(lambda: not is_listening(path))
            assert response.read().count(b'"stop":false') == TOKENS
        assert b'"stop":true' in response.content and is_gone(worker)
