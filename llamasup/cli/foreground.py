"""Serving in the foreground: the only place that handles signals."""

import asyncio
import contextlib
import json
import logging
import resource
import shlex
import signal

import uvloop

from llamasup.checks.plan import Plan
from llamasup.cli.console import Console
from llamasup.events import Level, Notice
from llamasup.server import Server, serving

OPEN_FILES = 8192  # each request takes two, and macOS starts us with 256


class _ToConsole(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console(Notice(self.format(record), Level.WARNING))


def serve_until_stopped(plan: Plan, drain_seconds: float, console: Console) -> None:
    logging.getLogger().addHandler(_ToConsole(console))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    with contextlib.suppress(asyncio.CancelledError):  # a stop during the load, or a second one
        uvloop.run(_serve(plan, drain_seconds, console))


async def _serve(plan: Plan, drain_seconds: float, console: Console) -> None:
    # Each signal cancels the wait that we are in: serving, then draining, then stopping.
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with serving(plan, console) as server:
        console.result(_announcement(plan, server))
        try:
            raise await server.model.worker.death()
        except asyncio.CancelledError:
            task.uncancel()
        if running := server.model.running:
            waiting = f"Finishing {running} running request(s), for up to {drain_seconds:g} s"
            console(Notice(f"{waiting}; Ctrl-C again stops at once"))
        await server.model.drain(drain_seconds)


def _announcement(plan: Plan, server: Server) -> str:
    body: dict[str, object]
    if plan.options.rerank:
        route, body = "rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}
    elif plan.options.embedding:
        route, body = "embeddings", {"input": "Hello"}
    else:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}
    command = ["curl", f"{server.url}/v1/{route}", "-d", json.dumps(body)]
    if server.socket_file:
        command += ["--unix-socket", server.socket_file]
    key = ' -H "Authorization: Bearer $LLAMA_API_KEY"' if plan.access.keys else ""
    return (
        f"Serving at {server.url}\nDevice: {server.model.worker.device}\n"
        f"Try: {shlex.join(command)}{key}"
    )
