"""The sockets that clients connect to."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

from llamasup.errors import ServerError
from llamasup.plan.access import Access
from llamasup.system.addresses import is_socket

BACKLOG = 2048
_LOOPBACK = "127.0.0.1"
_ADVICE = {
    errno.EADDRINUSE: "Stop what is using it, or choose another --port.",
    errno.EACCES: "Choose a --port above 1023, or a socket in a folder that you may write to.",
}


@contextlib.contextmanager
def listening(access: Access) -> Iterator[list[socket.socket]]:
    """Bound before the load, so that a taken port fails at once."""
    with contextlib.ExitStack() as stack:
        sockets, port = [], access.port
        for host in dict.fromkeys(
            _LOOPBACK if name == "localhost" else name for name in access.hosts
        ):
            is_file = is_socket(host)
            try:
                listener = stack.enter_context(
                    _unix(Path(host)) if is_file else _tcp(host, port, access)
                )
            except OSError as error:
                advice = _ADVICE.get(error.errno or 0, "Check --host.")
                where = host if is_file else f"{host} port {port}"
                cause = str(error.strerror or error).partition(" (while")[0]
                raise ServerError(f"Cannot listen on {where}: {cause}. {advice}") from error
            sockets.append(listener)
            if not is_file:
                port = listener.getsockname()[1]  # so that --port 0 is one port for all hosts
        yield sockets


@contextlib.contextmanager
def listening_privately(path: Path) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(_unix(path, mode=0o600))
        except OSError as error:
            cause = error.strerror or error
            raise ServerError(f"Cannot listen on {path}: {cause}. Check its folder.") from error
        yield listener


def _tcp(host: str, port: int, access: Access) -> socket.socket:
    # IPv4 first, for a name that has both.
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return socket.create_server(
        address,
        family=family,
        backlog=BACKLOG,
        reuse_port=access.reuse_port,
        dualstack_ipv6=access.hosts == ("::",),
    )


@contextlib.contextmanager
def _unix(path: Path, mode: int | None = None) -> Iterator[socket.socket]:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as caller:
            if caller.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that was killed
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            if mode:
                path.chmod(mode)  # nobody can connect before the next line
            listener.listen(BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)
