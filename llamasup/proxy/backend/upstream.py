"""A request's way through the fleet: a ticket in the queue, then a connection to a worker."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from urllib.parse import urlencode

from llamasup.events import Level, Listener, Notice
from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects.base import Json, Role
from llamasup.proxy.fields import with_fields
from llamasup.proxy.http.response import Headers, HTTPError
from llamasup.proxy.request import OWNER_HEADER, RESUME_HEADER, Request
from llamasup.proxy.routing import hint_for
from llamasup.proxy.unsupported import IGNORED_HEADER, RESUME_FIELD, ignored
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.queue import request_queue
from llamasup.supervisor.queue.affinity import NO_HINT
from llamasup.supervisor.queue.fairness import Caller
from llamasup.supervisor.queue.unavailable import Unavailable
from llamasup.supervisor.state import Model, Ticket, Worker
from llamasup.supervisor.worker.connection import LOCALHOST, Connection, Cut, NotSent, request_head
from llamasup.supervisor.worker.health import COMPUTE_ERROR
from llamasup.system import descriptors

END_SECONDS = 5
JOINED_BYTES = 64 << 10  # A smaller body is sent in one piece with its head.


class _Withdrawn(Unavailable):
    def __init__(self) -> None:
        super().__init__("A later request for its X-Conversation-Id ended this stream's wait.")


class FleetUpstream:
    """An `Upstream`."""

    _worker: Worker  # of the latest attempt

    def __init__(
        self,
        fleet: Fleet,
        model: Model,
        request: Request,
        emit: Listener,
        caller: Caller,
    ) -> None:
        self.leased_at: float | None = None
        self._begun = asyncio.Event()
        self._waiting_since: float | None = fleet.now()
        self._queued = self._loading = 0.0  # the seconds of the waits that are over
        self._fleet = fleet
        self._model = model
        self._request = request
        self._emit = emit
        self._weights: object = None  # those of every worker so far, or False if they differed
        self._connection: Connection | None = None
        fields = request.fields
        prompts = fields.prompts if request.route.takes_prompts else 1
        # Inputs pass so quickly that their request counts as one, or the worker would run dry.
        inputs = fields.inputs if request.kind in (Kind.EMBEDDING, Kind.RERANK) else 1
        uses_a_slot = request.route.uses_a_slot and request.method == "POST"
        self._ticket = Ticket(
            slots=request.choices * prompts if request.kind else int(uses_a_slot),
            caller=caller,
            id_slot=request.slot if request.kind is Kind.CHAT else None,
            items=prompts * inputs,
            is_read_only=request.method != "POST",
            counts_as_use=request.route.role is not Role.SLOTS,
            size=len(request.body),
            hint=hint_for(request) if len(model.spec.replicas) > 1 else NO_HINT,
            on_revoked=self._disconnect,
        )
        fleet.submit(model, self._ticket)

    def waits(self) -> tuple[str, float, float]:
        if (since := self._waiting_since) is None:
            return "running", self._queued, self._loading
        now, load = self._fleet.now(), self._model.deployment
        workers = load.workers if load and load.has_loaded and load.admits(self._ticket) else ()
        ready = [one.since for one in workers if one.is_serving]
        loaded = max(min(ready, default=now), since)
        phase = "queued" if ready else "loading"
        return phase, self._queued + now - loaded, self._loading + loaded - since

    def withdraw(self) -> None:
        """End its wait, if it waits, since a later request has ended or replaced its stream."""
        if self._ticket.worker is None:
            request_queue.remove(self._model.queue, self._ticket, _Withdrawn())

    async def end_at_its_worker(self, stream_id: str) -> None:
        if worker := self._ticket.worker:
            path = f"/v1/stream?{urlencode({'conv_id': stream_id})}"
            with contextlib.suppress(OSError):
                await worker.runner.process.pool.request(path, END_SECONDS, method="DELETE")

    async def until_begun(self) -> None:
        """Wait until its worker knows of it, or never will."""
        await self._begun.wait()

    async def send(self, fields: Json, tokens: Sequence[int] | None) -> tuple[int, Headers]:
        if self.leased_at:
            self._disconnect()
            self._fleet.retry(self._model, self._ticket, after_a_death=True)
        while True:
            self._worker = await self._lease()
            self.leased_at = self.leased_at or time.monotonic()
            notes = self._note_what_is_ignored()
            try:
                self._connection = connection = await self._open(fields, self._resumable(tokens))
                break
            except NotSent:
                self._fleet.retry(self._model, self._ticket, after_a_death=False)
        connection.on_ahead = self._note_lag
        await connection.head()
        self._begun.set()
        return connection.status, connection.headers + notes

    async def read(self) -> tuple[bytes, bool]:
        connection, runner, request = self._connection, self._worker.runner, self._request
        if connection is None:
            raise Cut("its lease was revoked")
        self._fleet.set_stalled(self._model, self._ticket, False)
        data = await connection.read()
        is_last = connection.is_complete
        if not self._ticket.is_read_only:
            runner.check_weights()
            if COMPUTE_ERROR.search(data):
                await runner.check_computation()
                if runner.has_ended:
                    raise Cut("the worker fails every request")
            if runner.is_corrupt:
                raise Cut("its weights changed")
        if is_last:
            self._note_lag()
            sets_scales = request.route.role is Role.ADAPTERS and request.method == "POST"
            if sets_scales and connection.status == 200:
                self._fleet.set_adapter_scales(self._model, self._ticket, request.body)
        return data, is_last

    async def explain_cut(self) -> str:
        if self._ticket.error:
            raise self._ticket.error
        if how := await self._worker.runner.process.death():
            return f"llama-server died before it finished the answer ({how})"
        if self._worker.runner.has_ended:
            raise HTTPError(502, "llama-server was stopped before the answer was finished.")
        raise HTTPError(502, "llama-server closed the connection before it finished the answer.")

    def blame(self) -> None:
        if self._ticket.is_quarantined:
            self._fleet.blame(self._worker, hash(self._request.body))

    def close(self, *, answered: bool) -> None:
        request, connection = self._request, self._connection
        self._begun.set()
        if connection and answered and request.kind and connection.status == 200:
            self._fleet.note_success(self._worker)
        # llama-server reads a body only on a POST, and would take another for the next request.
        is_read = request.method == "POST" or (request.method == "GET" and not request.body)
        if connection and is_read:
            self._connection = None
            self._worker.runner.process.pool.release(connection)
        self._disconnect()
        self._ticket.on_revoked = None  # A cycle would be left for the garbage collector.
        self._fleet.release(self._model, self._ticket)

    async def _lease(self) -> Worker:
        self._waiting_since = self._waiting_since or self._fleet.now()
        try:
            return await self._ticket.lease()
        except _Withdrawn as error:
            raise HTTPError(409, str(error), final=True) from None
        finally:
            _, self._queued, self._loading = self.waits()
            self._waiting_since = None

    def _resumable(self, tokens: Sequence[int] | None) -> Sequence[int] | None:
        """Tokens are never handed to other weights than made them. Such a worker starts anew."""
        if tokens is None:
            return None
        worker = self._worker
        weights = worker.runner.weights, worker.replica.spec.adapters, worker.adapter_scales
        is_the_same = self._weights == weights or not (tokens or self._weights is False)
        self._weights = is_the_same and weights
        return tokens if is_the_same else None

    def _note_what_is_ignored(self) -> Headers:
        if not (found := ignored(self._request, has_tools=self._worker.runner.has_tools)):
            return []
        for name in found.keys() - self._model.ignored:
            self._model.ignored.add(name)
            text = f"A request's {name} had no effect. {found[name]}"
            self._emit(Notice(text, Level.WARNING, model=self._model.name))
        return [(IGNORED_HEADER, ", ".join(found).encode())]

    async def _open(self, fields: Json, tokens: Sequence[int] | None) -> Connection:
        request = self._request
        body = with_fields(request.body, fields | {RESUME_FIELD: tokens} if tokens else fields)
        size = sum(map(len, body))
        self._worker.runner.check_weights(own_leases=1)
        if self._worker.runner.is_stale:
            raise NotSent("the worker is being replaced")
        headers = [LOCALHOST, *request.forwarded_headers, (OWNER_HEADER, request.owner)]
        if tokens is not None:
            headers.append((RESUME_HEADER, b"%d" % len(tokens)))
        pieces = [request_head(request.method, request.target, size, headers), *body]
        try:
            pieces = pieces if size > JOINED_BYTES else [b"".join(pieces)]
            return await self._worker.runner.process.pool.open(
                pieces, below=descriptors.limit_for_requests()
            )
        except NotSent:
            raise
        except OSError:
            raise HTTPError(503, f"{descriptors.SHORTAGE}. Try again soon.") from None

    def _note_lag(self) -> None:
        self._fleet.set_stalled(self._model, self._ticket, True)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
