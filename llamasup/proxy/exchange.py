"""One request, from its first attempt to its whole answer or an error that says why."""

import asyncio
import json
import secrets
from typing import Any

from llamasup.checks.plan import Plan
from llamasup.events import Level, Notice
from llamasup.proxy import routes
from llamasup.proxy.body import Budget
from llamasup.proxy.delivery import Delivery, Transcript
from llamasup.proxy.relay import Cut, NotSent, Request, relay
from llamasup.proxy.replay import RANDOM_SEEDS, Completion, failed, with_seed
from llamasup.proxy.reply import Refusal, Reply
from llamasup.supervisor.gate import Lease
from llamasup.supervisor.model import Model
from llamasup.supervisor.worker import Worker

PING_SECONDS = 2
TRIAL_EVENTS = 64  # past the cut; the dead worker may have been a little ahead of us
# Parsing a larger request would hold up all the others.
MAX_PARSED_BYTES = 16 << 20
MAX_PARSED_VALUES = 100_000
COMPLETED = "A stream that a crash had cut was completed"
_STOPPED = "llamasup was stopped before the answer was finished."
_CLOSED = "llama-server closed the connection before it finished the answer."


class Exchange:
    def __init__(
        self,
        request: Request,
        body: list[bytes],
        model: Model,
        lease: Lease,
        reply: Reply,
        budget: Budget,
    ) -> None:
        self._request = request
        self._body = body  # as the worker gets it, which may be with our seed
        self._clients_body = body
        self._model = model
        self._lease = lease
        self._reply = reply
        self._plan: Plan | None = None  # under which the client's part of the answer was made
        fields = _stream_fields(request, body)
        self._new_events = 0
        lease.uses_a_slot = request.route in routes.GENERATING or "/slots/" in request.route
        # The worker goes on with such a stream when its client has left.
        conversation = dict(request.headers).get(b"x-conversation-id")
        self.is_resumable = fields is not None and bool(conversation)
        # A new worker's buffer would not match the offsets that a client resumes from.
        wanted = model.plan.settings.replay and not self.is_resumable
        replayable = wanted and fields and request.route in routes.COMPLETABLE
        self._transcript = Transcript(budget) if replayable else None
        self._seed = fields.get("seed") if fields else None
        # One seed would give equal prompts equal answers.
        self._may_seed = bool(replayable and fields and not _has_several_prompts(fields))

    async def run(self) -> None:
        pings = None
        try:
            while not await self._attempt():
                if self._reply.started and not pings:
                    pings = asyncio.create_task(self._keep_alive())
            if pings:
                self._model.listener(Notice(COMPLETED))
        except Refusal as refusal:
            self._model.listener(Notice(f"A request failed: {refusal}", Level.WARNING))
            raise
        finally:
            if pings:
                pings.cancel()
            if self._transcript:
                self._transcript.close()

    async def _attempt(self) -> bool:
        """Whether the client has its whole answer. Raises if it never will."""
        async with self._model.gate.worker_for(self._lease) as worker:
            sink = self._sink(worker.plan)
            try:
                await relay(self._request, self._body, worker, sink)
            except NotSent:
                return False
            except Cut:
                await self._consider_another_attempt(worker)
                return False
        if sink.status < 500:
            self._model.restarts.clear()
        if (self._request.method, self._request.route, sink.status) == (
            "POST",
            "/lora-adapters",
            200,
        ):
            self._model.adapter_scales = b"".join(self._body)
        return True

    def _sink(self, plan: Plan) -> Delivery | Completion:
        if self._reply.started:
            assert self._transcript is not None
            self._require_the_same_options(plan)
            return Completion(self._reply, self._transcript, self._count_new_events)
        self._plan = plan
        seed = plan.options.seed if self._seed is None else self._seed
        if self._may_seed and seed in RANDOM_SEEDS:
            self._seed = secrets.randbelow(2**31)
            self._body = with_seed(self._body, self._seed)
        generates = self._request.method == "POST" and self._request.route in routes.GENERATING
        on_events = self._count_new_events if self._lease.suspect else None
        return Delivery(
            self._reply, self._transcript, generates and not self.is_resumable, on_events
        )

    def _count_new_events(self, events: bytes) -> None:
        self._new_events += events.count(b"\n\n")
        if self._new_events >= TRIAL_EVENTS:
            self._model.gate.end_trial(self._lease)

    def _require_the_same_options(self, plan: Plan) -> None:
        if self._plan is None or plan.argv != self._plan.argv:
            raise failed("the model has been reloaded since")

    async def _consider_another_attempt(self, worker: Worker) -> None:
        how = await worker.death()
        if how is None:
            raise Refusal(502, _STOPPED if worker.has_ended else _CLOSED)
        died = f"llama-server died before it finished the answer ({how})"
        if self._lease.suspect:
            self._model.restarts.blame(hash(b"".join(self._clients_body)))
            raise Refusal(
                502, f"{died}, twice in a row. This request may be the cause.", final=True
            )
        if self._reply.started:
            if self._transcript is None or self._transcript.data is None:
                raise Refusal(502, f"{died}, and this stream cannot be replayed. Ask again.")
            self._require_the_same_options(self._model.plan)
        elif not routes.is_repeatable(self._request.method, self._request.route):
            raise Refusal(
                502,
                f"{died}. The request may have had its effect, so it was not repeated.",
                final=True,
            )
        self._lease.suspect = True

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self._reply.ping()


def _stream_fields(request: Request, body: list[bytes]) -> dict[str, Any] | None:
    """The request's JSON, if it asks for a stream; empty if it may, but is too large to tell."""
    if request.method != "POST" or request.route not in routes.GENERATING:
        return None
    text = b"".join(body)
    if b'"stream"' not in text:
        return None
    if len(text) > MAX_PARSED_BYTES or text.count(b",") > MAX_PARSED_VALUES:
        return {}
    try:
        fields = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None  # the worker says what is wrong with it
    return fields if isinstance(fields, dict) and fields.get("stream") is True else None


def _has_several_prompts(fields: dict[str, Any]) -> bool:
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and sum(not isinstance(part, int) for part in prompt) > 1
