"""An HTTP client that costs far less than what it measures, as it shares two cores with that."""

import contextlib
import json
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import httptools

PATIENCE_SECONDS = 300
Port = int | Path  # on loopback, or a Unix socket
Result = TypeVar("Result")


def request(path: str, body: object = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


def with_key(data: bytes, key: str) -> bytes:
    return data.replace(b"\r\n", f"\r\nX-Api-Key: {key}\r\n".encode(), 1)


class Connection:
    """Kept alive for as long as the server allows."""

    def __init__(self, port: Port) -> None:
        self.body = bytearray()
        self.socket: socket.socket | None = None
        self._port = port
        self._parser = httptools.HttpResponseParser(self)
        self._is_whole = self._is_kept = False

    def send(self, data: bytes) -> socket.socket:
        if self.socket is None or not self._is_kept:
            self.close()
            self.socket = _connect(self._port)
            self._parser = httptools.HttpResponseParser(self)
        self.body.clear()
        self._is_whole = False
        self.socket.sendall(data)
        return self.socket

    def read(self) -> bool:
        """Whether the answer is now whole. One that is cut, or no success, is an error."""
        assert self.socket is not None
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("the answer was cut")
        self._parser.feed_data(data)
        if self._is_whole and (status := self._parser.get_status_code()) != 200:
            raise ConnectionError(f"status {status}: {self.body[:300].decode()}")
        return self._is_whole

    def ask(self, data: bytes) -> float:
        """The seconds that it took."""
        started = time.perf_counter()
        self.send(data)
        while not self.read():
            pass
        return time.perf_counter() - started

    def close(self) -> None:
        if self.socket:
            self.socket.close()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self._is_whole, self._is_kept = True, self._parser.should_keep_alive()


def _connect(port: Port) -> socket.socket:
    if isinstance(port, Path):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(port))
    else:
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(PATIENCE_SECONDS)
    return connection


def ask_each(port: Port, requests: Sequence[bytes]) -> list[float]:
    with contextlib.closing(Connection(port)) as connection:
        return [connection.ask(one) for one in requests]


def ask_together(port: Port, requests: Sequence[bytes]) -> list[bytes]:
    connections = [Connection(port) for _ in requests]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for connection, one in zip(connections, requests, strict=True):
            stack.callback(connection.close)
            selector.register(connection.send(one), selectors.EVENT_READ, connection)
        while selector.get_map():
            if not (ready := selector.select(PATIENCE_SECONDS)):
                raise TimeoutError
            for key, _ in ready:
                if key.data.read():
                    selector.unregister(key.fileobj)
    return [bytes(connection.body) for connection in connections]


def until_answered(port: Port, data: bytes) -> None:
    retried(lambda: ask_each(port, [data]))


def retried(ask: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return ask()
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)
