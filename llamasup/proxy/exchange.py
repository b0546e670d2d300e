"""One request, from its first attempt to its whole answer or an error that says why."""

import asyncio
import random
import time

from llamasup.channel import Cut, NotSent
from llamasup.events import Level, Notice
from llamasup.proxy import routes
from llamasup.proxy.body import Budget
from llamasup.proxy.content import Content
from llamasup.proxy.delivery import Delivery, Transcript
from llamasup.proxy.relay import Request, relay
from llamasup.proxy.replay import RANDOM_SEEDS, Completion, with_seed
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.routing import hint_for
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor.affinity import NO_HINT
from llamasup.supervisor.gate import Lease, Unavailable
from llamasup.supervisor.model import Model
from llamasup.supervisor.replica import Replica
from llamasup.supervisor.worker import Worker

PING_SECONDS = 2
TRIAL_EVENTS = 64  # past the cut; the dead worker may have been a little ahead of us
COMPLETED = "A stream that a crash had cut was completed"
_SEEDS = random.Random()  # our own, as a host program may have seeded the shared one
_STOPPED = "llamasup was stopped before the answer was finished."
_CLOSED = "llama-server closed the connection before it finished the answer."


class Exchange:
    def __init__(
        self, request: Request, content: Content, model: Model, reply: Reply, budget: Budget
    ) -> None:
        self._request = request
        self._content = content
        self._body = [content.data]  # as the worker gets it, which may be with our seed
        self._model = model
        self._reply = reply
        self._budget = budget
        self._lease = Lease()
        self._lease.uses_a_slot = request.route in routes.GENERATING or "/slots/" in request.route
        self._transcript: Transcript | None = None
        self._new_events = 0
        self.sent_at = 0.0  # when a worker was first lent to it, on the monotonic clock
        self._generates = request.method == "POST" and request.route in routes.GENERATING
        self._streams = self._generates and content.get("stream") is True
        # The worker goes on with such a stream when its client has left.
        self.is_resumable = self._streams and bool(request.conversation)
        # A client may look the first up at the worker; the second would block the other slots.
        self._goes_straight_on = self.is_resumable or content.get("id_slot") not in (None, -1)

    async def run(self) -> None:
        has_replicas = len(self._model.spec.replicas) > 1
        hint = hint_for(self._request, self._content) if has_replicas else NO_HINT
        while True:
            replica = await self._model.enter(hint)
            try:
                if self._generates and not self._goes_straight_on:
                    await replica.backlog.enter(self._lease)
                return await self._ask(replica)
            except Unavailable:
                has_others = any(not other.failure for other in self._model.replicas)
                if self.sent_at or not (replica.failure and has_others):
                    raise
            finally:
                replica.backlog.leave(self._lease)
                self._model.leave(replica, only_looked=self._request.is_a_look)

    async def _ask(self, replica: Replica) -> None:
        pings = None
        try:
            if self._streams:
                self._prepare_for_a_replay(replica.spec)
            while not await self._attempt(replica):
                if self._reply.started and not pings:
                    pings = asyncio.create_task(self._keep_alive())
            if pings:
                self._model.report(Notice(COMPLETED))
        except Refusal as refusal:
            self._model.report(Notice(f"A request failed: {refusal}", Level.WARNING))
            raise
        finally:
            if pings:
                pings.cancel()
            if self._transcript:
                self._transcript.close()

    def _prepare_for_a_replay(self, spec: WorkerSpec) -> None:
        # A new worker's buffer would not match the offsets that a client resumes from.
        is_completable = self._request.route in routes.COMPLETABLE and not self.is_resumable
        if not (is_completable and spec.settings.replay):
            return
        self._transcript = Transcript(self._budget)
        seed = self._content.get("seed")
        is_random = (spec.options.seed if seed is None else seed) in RANDOM_SEEDS
        # One seed would give equal prompts equal answers.
        if is_random and not _may_have_several_prompts(self._request, self._content):
            self._body = with_seed(self._content.data, _SEEDS.getrandbits(31))

    async def _attempt(self, replica: Replica) -> bool:
        """Whether the client has its whole answer. Raises if it never will."""
        sink = self._sink(replica)

        def on_begun() -> None:
            # Not at the last byte, or slow readers would keep others from a worker that is idle.
            replica.backlog.leave(self._lease)

        try:
            worker = await replica.gate.borrow(self._lease)
            self.sent_at = self.sent_at or time.monotonic()
            try:
                await relay(self._request, self._body, worker, sink, on_begun)
            except NotSent:
                return False
            except Cut:
                await self._consider_another_attempt(replica, worker)
                return False
        finally:
            replica.gate.release(self._lease)
        if sink.status < 500:
            replica.restarts.clear()
        request = self._request
        if (request.method, request.route, sink.status) == ("POST", "/lora-adapters", 200):
            self._model.set_adapter_scales(replica, self._content.data)
        return True

    def _sink(self, replica: Replica) -> Delivery | Completion:
        def count(events: bytes) -> None:
            self._new_events += events.count(b"\n\n")
            if self._new_events >= TRIAL_EVENTS:
                replica.gate.end_trial(self._lease)

        if self._reply.started:
            assert self._transcript is not None
            return Completion(self._reply, self._transcript, count)
        must_end_well = self._generates and not self.is_resumable
        on_events = count if self._lease.suspect else None
        return Delivery(self._reply, self._transcript, must_end_well, on_events)

    async def _consider_another_attempt(self, replica: Replica, worker: Worker) -> None:
        how = await worker.death()
        if how is None:
            raise Refusal(502, _STOPPED if worker.has_ended else _CLOSED)
        died = f"llama-server died before it finished the answer ({how})"
        if self._lease.suspect:
            replica.restarts.blame(hash(self._content.data))
            raise Refusal(
                502, f"{died}, twice in a row. This request may be the cause.", final=True
            )
        if self._reply.started:
            if self._transcript is None or self._transcript.data is None:
                raise Refusal(502, f"{died}, and this stream cannot be replayed. Ask again.")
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


def _may_have_several_prompts(request: Request, content: Content) -> bool:
    prompt = content.get("prompt")
    if content.is_abridged:
        return request.route != routes.CHAT and not isinstance(prompt, str)
    return isinstance(prompt, list) and sum(not isinstance(part, int) for part in prompt) > 1
