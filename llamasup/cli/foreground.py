"""Serving in the foreground: the only place that handles signals."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import shlex
import signal
import socket
from collections.abc import Iterator

import uvloop

from llamasup.cli.console import Console
from llamasup.cli.remote import DEFAULT_URL
from llamasup.errors import InputError, LlamasupError, ServerError
from llamasup.events import Event, Level, Listener, Notice, RequestEnded, WorkerLine
from llamasup.integrations.systemd.notify import Notifier, inherited_sockets, refuse_waiting_clients
from llamasup.plan.fleet import FleetSpec
from llamasup.plan.kinds import Kind
from llamasup.plan.planner import Planner
from llamasup.proxy.routes import chat_page
from llamasup.runtime import Service, serving
from llamasup.system import descriptors
from llamasup.system.tasks import Background, first_of

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
OPEN_FILES = 8192  # each request takes two, and macOS starts us with 256
_EXAMPLES: dict[Kind, tuple[str, dict[str, object]]] = {
    Kind.CHAT: (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50},
    ),
    Kind.EMBEDDING: ("embeddings", {"input": "Hello"}),
    Kind.RERANK: ("rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
}


class _ToConsole(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console(Notice(self.format(record), Level.WARNING))


def serve_until_stopped(planner: Planner, console: Console) -> None:
    notifier, inherited = Notifier(), inherited_sockets()

    def listener(event: Event) -> None:
        console(event)
        if not isinstance(event, WorkerLine | RequestEnded):
            notifier(event)

    try:
        spec = planner(listener, None)
        console.configure(spec.options)
        logging.getLogger().addHandler(_ToConsole(console))
        allow_open_files()
        with contextlib.suppress(asyncio.CancelledError):  # a stop during the load, or a second one
            uvloop.run(_serve(spec, planner, listener, inherited, console, notifier))
    except LlamasupError as error:
        notifier.failed(str(error))
        if isinstance(error, InputError):
            refuse_waiting_clients(inherited)
        raise


def allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if descriptors.limit() < descriptors.LOWEST_LIMIT:
        raise ServerError(f"Only {hard} files may be open. Raise that to 1024 (ulimit -n 1024).")


async def _serve(
    spec: FleetSpec,
    planner: Planner,
    listener: Listener,
    inherited: list[socket.socket],
    console: Console,
    notifier: Notifier,
) -> None:
    chores = Background(lambda error: console(Notice(repr(error), Level.ERROR)))
    chores.start(notifier.feed_watchdog())
    hung_up = asyncio.Event()
    if not spec.catch_all:  # `run` ends with its terminal, as a foreground command does
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    with _signals_cancel_this_task() as task:
        async with serving(spec, planner, listener, inherited) as service:
            fleet = service.fleet
            console.result(_announcement(service))
            notifier.ready(service.url)
            gc.freeze()  # or every full collection would stall requests to look through it all
            try:
                await first_of(fleet.watch(), _reload_on(hung_up, service))
            except asyncio.CancelledError:
                task.uncancel()
            notifier.stopping()
            if inherited:  # systemd keeps them open, and their clients waiting, for the next start
                await service.http.hand_over()
            seconds = fleet.spec.settings.drain_timeout
            if running := service.traffic.open_requests:
                waiting = f"Finishing {running} running request(s), for up to {seconds:g} s"
                console(Notice(f"{waiting}; Ctrl-C again stops at once"))
            await first_of(service.drain(), fleet.watch())


async def _reload_on(hung_up: asyncio.Event, service: Service) -> None:
    while await hung_up.wait():
        hung_up.clear()
        with contextlib.suppress(LlamasupError):  # the service has told of it
            await service.reload()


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


def _ways_to_chat(spec: FleetSpec, url: str, model: str) -> Iterator[str]:
    address = spec.access.socket or url
    command = ["llamasup", "chat", *([] if spec.catch_all else [model])]
    command += [] if address == DEFAULT_URL else ["--url", address]
    yield f"Chat: {shlex.join(command)}"
    if address == url and chat_page.is_wanted(spec):
        has_page = spec.access.chat_page or chat_page.worker_has_page(spec)
        yield f"Chat page: {url}/" if has_page else "Chat page: run `llamasup build --chat-page`"


def _announcement(service: Service) -> str:
    url, spec = service.url, service.fleet.spec
    first = min(spec.models, key=lambda model: model.kind is not Kind.CHAT)
    route, body = _EXAMPLES[first.kind]
    facts: dict[str, object]
    if spec.catch_all:
        runner = next(service.fleet.state.workers()).runner
        facts = {"device": runner.device, "placement": vars(runner.placement)}
        lines = [f"Device: {runner.device}", f"Placement: {runner.placement}"]
    else:
        loaded = {
            one.model.name: [worker.runner.placement for worker in one.workers]
            for one in service.fleet.state.deployments
        }
        placements = {name: list(map(vars, some)) for name, some in loaded.items()}
        facts = {"models": list(service.fleet.models), "placements": placements}
        body = {"model": first.name, **body}
        lines = [
            f"Models: {', '.join(service.fleet.models)}",
            *(f"Placement of {name}: {one}" for name, some in loaded.items() for one in some),
            f"Status page: {url}/llamasup/",
        ]
    if first.kind is Kind.CHAT:
        lines += _ways_to_chat(spec, url, first.name)
    if spec.settings.json:
        return json.dumps({"url": url, **facts})
    command = ["curl", f"{url}/v1/{route}", "-d", json.dumps(body)]
    if spec.access.socket:
        command += ["--unix-socket", spec.access.socket]
    stand_in = "$LLAMA_API_KEY" if "LLAMA_API_KEY" in os.environ else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {stand_in}"' if spec.access.has_keys else ""
    return "\n".join([f"Serving at {url}", *lines, f"Try: {shlex.join(command)}{key}"])
