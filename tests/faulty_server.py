"""The real server behind a relay that injects faults which it cannot be made to show.

Run as `faulty_server.py FAULT_FILE SERVER ARGUMENTS...`. FAULT_FILE holds the fault's name, and
after it the id of the one process that has it, unless all do.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

GENERATION = re.compile(rb"POST (/v1)?/(completions?|chat/completions|messages|responses) ")
COMPUTE_ERROR = {"error": {"code": 500, "message": "Compute error.", "type": "server_error"}}


def fault():
    name, _, pid = (FAULT_FILE.read_text() if FAULT_FILE.exists() else "").partition(" ")
    return name if pid in ("", str(os.getpid())) else None


def response(status, body):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def to_the_server(client, server):
    with contextlib.suppress(OSError):
        while data := client.recv(1 << 16):
            name, generates = fault(), GENERATION.match(data)
            if name == "dies" and generates:
                os.kill(os.getpid(), signal.SIGSEGV)
            elif name == "poison" and b"POISON" in data:
                time.sleep(0.2)  # so that the other requests are at the worker too
                os.kill(os.getpid(), signal.SIGSEGV)
            elif (name == "fails" and generates) or (name == "picky" and b"POISON" in data):
                client.sendall(response(500, json.dumps(COMPUTE_ERROR).encode()))
            elif name == "garbles" and data.startswith(b"GET /props"):
                client.sendall(response(200, b"{not JSON"))
            else:
                server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)


def place_to_cut(data, matches):
    """Each line of the file `cuts` has a count and a pattern, for one process to die after."""
    first, _, rest = CUTS.read_bytes().partition(b"\n")
    count, _, pattern = first.partition(b" ")
    for event in re.finditer(rb"(?s)%b.*?\n\n" % pattern, data) if first else ():
        if next(matches) == int(count):
            CUTS.write_bytes(rest)
            return event.end()
    return None


def relay(client):
    with client, socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
        while server.connect_ex(INNER):
            time.sleep(0.005)
        threading.Thread(target=to_the_server, args=(client, server), daemon=True).start()
        matches = itertools.count(1)
        while data := server.recv(1 << 16):
            if fault() == "fails" and re.fullmatch(rb"(?s)\w+\r\n(data)?: .*\n\n\r\n", data):
                event = b"data: %b\n\n" % json.dumps(COMPUTE_ERROR, separators=",:").encode()
                client.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(event), event))
                break
            if fault() == "cuts" and (end := place_to_cut(data, matches)):
                client.sendall(data[:end])
                os.kill(os.getpid(), signal.SIGKILL)
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    FAULT_FILE, argv = Path(sys.argv[1]), sys.argv[2:]
    CUTS = FAULT_FILE.with_name("cuts")
    at = argv.index("--host") + 1
    outer, INNER = argv[at], argv[at].replace(".sock", "-inner.sock")
    subprocess.Popen([*argv[:at], INNER, *argv[at + 1 :]])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(outer)
        listener.listen()
        while True:
            threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()
