"""A Ray replica: one supervised worker, checked against its own node."""

import asyncio
import dataclasses
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Message, Scope

from llamasup.binary.devices import CUDA_CHOICE
from llamasup.errors import InputError, LlamasupError, ServerError
from llamasup.events import Event, Level, Listener, Notice, WorkerLine
from llamasup.integrations.ray.demands import Allowance
from llamasup.options import roles
from llamasup.options.model import Options
from llamasup.options.settings import HOST, Settings
from llamasup.plan.access import Access
from llamasup.plan.config.config import ParsedConfig, read_config
from llamasup.plan.config.document import Document
from llamasup.plan.config.policy import Policy
from llamasup.plan.fleet import FleetSpec
from llamasup.plan.planner import plan_fleet
from llamasup.runtime import Service
from llamasup.system.tasks import in_thread

QUEUED_MESSAGES = 64


class ModelReplica:
    async def __init__(self, document: Document, name: str, allowance: Allowance) -> None:  # type: ignore[misc]
        """Ray awaits this, and sends no request before it has returned."""

        def planner(listener: Listener, _: FleetSpec | None = None) -> FleetSpec:
            spec = plan_fleet(_for_one_replica(document, name, allowance), listener)
            if spec.models[0].replicas[0].offload.gpus and not allowance.gpus:
                raise InputError(
                    f"{name} would take GPUs that Ray has not given it. "
                    'Set n-gpu-layers = "all" to ask for one, or 0 for the CPU.'
                )
            return spec

        self._service: Service | None = None
        try:
            self._service = Service(await in_thread(planner, log), planner, log)
            await self._service.fleet.start()
        except LlamasupError as error:
            raise ServerError(f"On the node {socket.gethostname()}: {error}") from None
        self._app = self._service.app(_behind_the_ingress)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yield the ASGI messages of the response, as many at a time as have gathered."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue(QUEUED_MESSAGES)
        request: asyncio.Queue[Message] = asyncio.Queue()
        request.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            try:
                await self._app(scope, request.get, send)
            finally:
                await send(None)

        async def send(message: Message | None) -> None:
            if is_wanted:
                await messages.put(message)

        is_wanted, task = True, asyncio.create_task(run())
        try:
            while is_wanted:
                batch = [await messages.get()]
                batch += (messages.get_nowait() for _ in range(messages.qsize()))
                is_wanted = batch[-1] is not None
                yield [message for message in batch if message]
            await task  # for its error, if it had one
        finally:
            is_wanted = False
            task.cancel()

    def check_health(self) -> None:
        """Once llamasup gives up on the worker, Ray replaces the replica, maybe elsewhere."""
        for model in self._service.fleet.models.values() if self._service else ():
            if model.failure:
                raise model.failure

    async def __del__(self) -> None:
        if self._service:
            await self._service.fleet.save_prompts()  # Ray has waited for the requests.
            await self._service.stop()


def _for_one_replica(document: Document, name: str, allowance: Allowance) -> ParsedConfig:
    config = read_config(document)
    entry = next(one for one in config.entries if one.name == name)
    # The ingress does the proxy's part, and Ray has chosen the GPUs.
    unset: dict[str, Any] = dict.fromkeys(roles.PROXY)
    env = {key: value for key, value in entry.policy.env[0].items() if key != CUDA_CHOICE}
    presets = [one.name for one in config.presets if one.model == name]  # It has filled them in.
    entry = dataclasses.replace(
        entry,
        options=entry.options.replace(threads=allowance.threads, **unset),
        policy=Policy((*entry.policy.aliases, *presets), pinned=True, env=(env,)),
    )
    settings = Settings(memory={HOST: allowance.memory} if allowance.memory else {})
    return dataclasses.replace(
        config, entries=[entry], presets=(), named_keys=(), options=Options(), settings=settings
    )


def _behind_the_ingress(access: Access) -> Access:
    return dataclasses.replace(access, keys=())


def log(event: Event) -> None:
    if isinstance(event, Notice) or (isinstance(event, WorkerLine) and event.level < Level.INFO):
        level = logging.getLevelNamesMapping()[event.level.name]
        logging.getLogger("ray.serve").log(level, "%s", event.text)
