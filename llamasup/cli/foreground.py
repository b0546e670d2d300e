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
from llamasup.server import serving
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
        async with serving(plan, console) as (url, model):
            assert model.worker is not None
            console.result(_announcement(plan, url, model.worker.device))
            seconds = plan.settings.drain_timeout
            try:
                await model.watch()
            except asyncio.CancelledError:
                task.uncancel()
            if running := model.gate.admitted:
                waiting = f"Finishing {running} running request(s), for up to {seconds:g} s"
                console(Notice(f"{waiting}; Ctrl-C again stops at once"))
            await first_of(model.drain(seconds), model.watch())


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


def _announcement(plan: Plan, url: str, device: str) -> str:
    if plan.settings.json:
        return json.dumps({"url": url, "device": device})
    body: dict[str, object]
    if plan.options.rerank:
        route, body = "rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}
    elif plan.options.embedding:
        route, body = "embeddings", {"input": "Hello"}
    else:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}
    command = ["curl", f"{url}/v1/{route}", "-d", json.dumps(body)]
    if plan.access.hosts[0].endswith(".sock"):
        command += ["--unix-socket", plan.access.hosts[0]]
    stand_in = "$LLAMA_API_KEY" if "LLAMA_API_KEY" in os.environ else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {stand_in}"' if plan.access.keys else ""
    return f"Serving at {url}\nDevice: {device}\nTry: {shlex.join(command)}{key}"
