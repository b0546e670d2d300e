"""Resumable streams that wait in our queue, where their worker does not yet know of them."""

import contextlib
from weakref import WeakValueDictionary

from llamasup.proxy.backend.upstream import FleetUpstream
from llamasup.proxy.dialects.base import Json, Role
from llamasup.proxy.request import Request
from llamasup.supervisor.state import Model

LOOKUP_SECONDS = 5


class ResumableStreams:
    def __init__(self) -> None:
        # They are found by the model's name and their id.
        self._open: WeakValueDictionary[tuple[str, str], FleetUpstream] = WeakValueDictionary()

    def add(self, model: str, request: Request, upstream: FleetUpstream) -> None:
        self._open[model, request.stream_ids[0]] = upstream

    async def look_up(self, model: Model, request: Request) -> list[Json]:
        """Return those of the request's streams that this model's workers hold."""
        await self.settle(model.name, request)
        workers = model.deployment.workers if model.deployment else []
        body, found = {"conversation_ids": request.stream_ids}, []
        for pool in [one.runner.process.pool for one in workers if one.is_serving]:
            with contextlib.suppress(OSError):  # A worker that dies takes its streams with it.
                found += await pool.request_json(request.path, LOOKUP_SECONDS, body)
        return found

    async def settle(self, model: str, request: Request) -> None:
        """Do for waiting streams what the worker does for its own."""
        ids = request.stream_ids
        if request.is_resumable or request.method == "DELETE":
            if earlier := self._open.get((model, ids[0])):
                earlier.withdraw()
                # The new one waits its turn like any other, but not for the one that it replaces.
                if request.is_resumable:
                    await earlier.end_at_its_worker(ids[0])
            return
        variants = tuple(f"{one}::" for one in ids if request.route.role is Role.LOOKUP)
        for (name, one), upstream in list(self._open.items()):
            if name == model and (one in ids or one.startswith(variants)):
                await upstream.until_begun()
