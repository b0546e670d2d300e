"""Keeping ggml-rpc-server running, for a llama-server on another machine to compute on."""

import contextlib
import io
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from llamasup.binary.build import RPC_SERVER_NAME
from llamasup.binary.environment import server_environment
from llamasup.binary.locate import describe, obtain_server
from llamasup.binary.probe import PROBE_SECONDS, driver_stand_in
from llamasup.errors import InputError, ServerError, quoted
from llamasup.events import Level, Listener, Notice, WorkerLine
from llamasup.options.model import Options
from llamasup.options.settings import Settings
from llamasup.plan.checks.devices import choose_offload
from llamasup.supervisor.rules.restarts import MAX_FAILURES, Restarts
from llamasup.supervisor.worker.diagnosis import SHOWN_LINES, describe_exit
from llamasup.system.machine import is_loopback
from llamasup.system.process import GuardedProcess
from llamasup.system.tools import LINE_CHARACTERS

WHY_LOOPBACK = (
    "The RPC protocol has no authentication and no encryption, and whoever can connect can crash "
    "the worker or take it over"
)
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class RpcRequest:
    host: str
    port: int
    threads: int | None = None
    devices: Sequence[str] = ()
    cache: bool = False
    allow_cpu: bool = False
    server: Path | None = None


def keep_running(
    request: RpcRequest, listener: Listener, on_ready: Callable[[str], None]
) -> NoReturn:
    """A first start is not retried. A KeyboardInterrupt ends it, with the process reaped."""
    host = _listenable(request.host, request.port)
    argv = _command(request, host, listener)
    if is_loopback(host):
        listener(Notice(f"{WHY_LOOPBACK}, so it listens on loopback unless --host says otherwise."))
    else:
        text = f"{WHY_LOOPBACK}. Let only trusted machines reach {host} port {request.port}."
        listener(Notice(text, Level.WARNING))
    restarts, has_started = Restarts(), False

    def listens() -> None:
        nonlocal has_started
        if not has_started:
            on_ready(f"{host}:{request.port}")
        has_started = True

    def hear(line: str) -> None:
        listener(WorkerLine(line, Level.INFO))
        if "Accepted client connection" in line:  # it works, so its next death is a first
            restarts.clear()

    while True:
        born = time.monotonic()
        diagnosis = _one_life(argv, hear, listens)
        delay = restarts.delay_after(time.monotonic() - born)
        if not has_started or delay is None:
            why = f"Giving up, as it failed {MAX_FAILURES} times in a row. " if has_started else ""
            raise ServerError(f"{why}{diagnosis}")
        listener(Notice(f"{diagnosis}\nStarting a new one in {delay:g} s", Level.WARNING))
        time.sleep(delay)


def _listenable(host: str, port: int) -> str:
    """As the IPv4 address that the server needs. It would exit with status 0 for a taken port."""
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} is no IPv4 address or name. Give one.") from None
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ServerError(f"Cannot listen on {host} port {port}: {cause}. Check both.") from None
    return address


def _command(request: RpcRequest, host: str, listener: Listener) -> list[str]:
    binary = describe(obtain_server(request.server, listener))
    program = binary.path.resolve().with_name(RPC_SERVER_NAME)
    if not program.exists():
        raise InputError(f"There is no {program}. `llamasup build` makes it beside llama-server.")
    known = ["CPU", *(gpu.name for gpu in binary.devices.gpus)]
    if unknown := [name for name in request.devices if name not in known]:
        raise InputError(f"--device {unknown[0]} is not here. Choose from: {', '.join(known)}.")
    settings = Settings(allow_cpu=request.allow_cpu)
    if not request.devices and (warning := choose_offload(Options(), binary, settings).warning):
        listener(Notice(warning, Level.WARNING))
    return [
        *(str(program), "--host", host, "--port", str(request.port)),
        *(["--threads", str(request.threads)] if request.threads else []),
        *(["--device", ",".join(request.devices)] if request.devices else []),
        *(["--cache"] if request.cache else []),
    ]


def _one_life(argv: list[str], hear: Callable[[str], None], listens: Callable[[], None]) -> str:
    """Returns how it ended."""
    process = GuardedProcess(argv, server_environment() | driver_stand_in(Path(argv[0])))
    tail: deque[str] = deque(maxlen=SHOWN_LINES)
    with io.TextIOWrapper(process.output, errors="replace") as output:
        try:
            if _comes_to_listen(process):
                listens()
            while line := output.readline(LINE_CHARACTERS):
                tail.append(line.rstrip())
                hear(line.rstrip())
        finally:
            process.kill()
            status = process.child.wait()
    return f"{RPC_SERVER_NAME} ended ({describe_exit(status)}). Last log lines:\n{quoted(tail)}"


def _comes_to_listen(process: GuardedProcess) -> bool:
    """Its sockets are looked at, as a connection would take the place of a client's."""
    deadline = time.monotonic() + PROBE_SECONDS
    while process.child.poll() is None:
        with contextlib.suppress(psutil.Error):
            sockets = psutil.Process(process.child.pid).net_connections("tcp")
            if any(one.status == psutil.CONN_LISTEN for one in sockets):
                return True
        if time.monotonic() > deadline:
            process.child.kill()
        time.sleep(POLL_SECONDS)
    return False
