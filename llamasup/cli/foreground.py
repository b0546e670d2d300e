"""Serving in the foreground: the only place that handles signals."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import shlex
import signal
from collections.abc import Iterator

import uvloop

from llamasup.checks.plan import Plan
from llamasup.cli.console import Console
from llamasup.events import Level, Notice
from llamasup.server import Server, serving
from llamasup.tasks import first_of

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
OPEN_FILES = 8192  # each request takes two, and macOS starts us with 256


class _ToConsole(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console(Notice(self.format(record), Level.WARNING))


def serve_until_stopped(plan: Plan, console: Console) -> None:
    logging.getLogger().addHandler(_ToConsole(console))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    with contextlib.suppress(asyncio.CancelledError):  # a stop during the load, or a second one
        uvloop.run(_serve(plan, console))


async def _serve(plan: Plan, console: Console) -> None:
    with _signals_cancel_this_task() as task:
        async with serving(plan, console) as server:
            console.result(_announcement(plan, server))
            model, seconds = server.model, plan.settings.drain_timeout
            try:
                await model.worker.watch()
            except asyncio.CancelledError:
                task.uncancel()
            if model.running:
                waiting = f"Finishing {model.running} running request(s), for up to {seconds:g} s"
                console(Notice(f"{waiting}; Ctrl-C again stops at once"))
            await first_of(model.drain(seconds), model.worker.watch())


@contextlib.contextmanager
def _signals_cancel_this_task() -> Iterator[asyncio.Task[object]]:
    """Each signal ends the wait that the task is in: serving, then draining, then stopping."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        yield task
    finally:
        for number in STOP_SIGNALS:  # a late one must not change the exit status
            signal.signal(number, signal.SIG_IGN)


def _announcement(plan: Plan, server: Server) -> str:
    if plan.settings.json:
        return json.dumps({"url": server.url, "device": server.model.worker.device})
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
    stand_in = "$LLAMA_API_KEY" if "LLAMA_API_KEY" in os.environ else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {stand_in}"' if plan.access.keys else ""
    return (
        f"Serving at {server.url}\nDevice: {server.model.worker.device}\n"
        f"Try: {shlex.join(command)}{key}"
    )
