"""One request, from its first attempt to its whole answer or an error that says why."""

import random

from llamasup.events import Level, Listener, Notice
from llamasup.plan.kinds import Kind
from llamasup.proxy.backend.interface import Upstream
from llamasup.proxy.dialects.base import Json
from llamasup.proxy.http.response import HTTPError, ResponseWriter, WorkerRefusal
from llamasup.proxy.relay.keepalive import Keepalive
from llamasup.proxy.relay.replay import Replay
from llamasup.proxy.relay.stream import Passthrough
from llamasup.proxy.relay.transcript import Transcript
from llamasup.proxy.request import ByteBudget, Request
from llamasup.proxy.routing import ModelInfo
from llamasup.supervisor.state import QUARANTINE_DEATHS
from llamasup.supervisor.worker.connection import Cut

PING_SECONDS = 30  # --sse-ping-interval's own
RANDOM_SEEDS = (None, -1, 2**32 - 1)  # what llama-server takes for "pick one"
COMPLETED = "A stream that a crash had cut was completed"
_SEEDS = random.Random()  # A host program may have seeded the shared one.


class ProxiedRequest:
    def __init__(
        self,
        request: Request,
        writer: ResponseWriter,
        model: ModelInfo,
        upstream: Upstream,
        emit: Listener,
        budget: ByteBudget,
    ) -> None:
        self._request = request
        self._writer = writer
        self._model = model
        self.upstream = upstream
        self._emit = emit
        self.retries = self.resumes = 0
        self.sent_tokens: int | None = None  # known only for a stream that did not end
        self._fields: Json = {}  # what the worker gets besides the client's own
        self._transcript: Transcript | None = None
        # A client of a resumable stream counts the worker's bytes, so it has to get just those.
        self._is_ours = request.streams and not request.is_resumable
        if self._is_ours and model.replay:
            self._transcript = Transcript(budget)
        self._place_the_seed()

    async def run(self) -> None:
        answered = was_cut = False
        keepalive = Keepalive(self._writer, self._ping_seconds()) if self._is_ours else None
        try:
            deaths = 0
            while not await self._attempt():
                deaths += 1
                self._check_for_another_attempt(await self.upstream.explain_cut(), deaths)
                was_cut = self._writer.has_answer
                self.resumes, self.retries = self.resumes + was_cut, self.retries + (not was_cut)
                if keepalive and was_cut:
                    keepalive.hurry()
            answered = True
            if was_cut:
                self._emit(Notice(COMPLETED, model=self._model.served_by))
        except HTTPError as error:
            if error.status >= 500 and not isinstance(error, WorkerRefusal):
                text = f"A request failed: {error}"
                self._emit(Notice(text, Level.WARNING, model=self._model.served_by))
            raise
        finally:
            self.upstream.close(answered=answered)
            if keepalive:
                keepalive.close()
            if self._transcript:
                self.sent_tokens = None if answered else len(self._transcript.tokens()) or None
                self._transcript.close()

    def _ping_seconds(self) -> float:
        choices = (self._request.fields.sse_ping_interval, self._model.ping_seconds)
        return next((one for one in choices if type(one) is int and one < 1 << 31), PING_SECONDS)

    def _place_the_seed(self) -> None:
        """Put the seed where the worker reads it. We choose a random one, for a replay's sake."""
        request, fields = self._request, self._request.fields
        seed = fields.seed
        is_random = (self._model.seed if seed is None else seed) in RANDOM_SEEDS
        # One seed would give equal prompts equal answers.
        has_several = request.route.takes_prompts and fields.prompts > 1
        if is_random and self._transcript and not has_several:
            seed = _SEEDS.getrandbits(31)
        if not request.dialect.plain_fields:
            self._fields = {} if seed is fields.seed else {"seed": seed}
        elif seed is not None and isinstance(extra := fields.extra_params or {}, dict):
            self._fields = {"extra_params": {"seed": seed} | extra}

    async def _attempt(self) -> bool:
        """Return whether the client now has its whole answer."""
        sink = await self._sink()
        tokens = self._transcript.tokens() if self._transcript else None
        try:
            sink.start(*await self.upstream.send(self._fields, tokens))
            # The answer to a HEAD has the length of a body that never comes.
            if is_last := self._request.method == "HEAD":
                await sink.write(b"", last=True)
            while not is_last:
                data, is_last = await self.upstream.read()
                await sink.write(data, last=is_last)
        except Cut:
            return False
        return True

    async def _sink(self) -> Passthrough | Replay:
        request = self._request
        if self._writer.has_answer:
            assert self._transcript is not None
            replay = Replay(self._writer, request.dialect, self._transcript)
            await replay.read_transcript()
            return replay
        must_end_well = request.kind is Kind.CHAT and not request.is_resumable
        return Passthrough(self._writer, request.dialect, self._transcript, must_end_well)

    def _check_for_another_attempt(self, death: str, deaths: int) -> None:
        if deaths > QUARANTINE_DEATHS:
            self.upstream.blame()
            text = f"{death}, {deaths} times during this request, which may be the cause."
            raise HTTPError(502, text, final=True)
        if self._writer.has_answer or (self._writer.started and not self._is_ours):
            if self._transcript is None or self._transcript.data is None:
                raise HTTPError(502, f"{death}, and this stream cannot be replayed. Ask again.")
        elif not self._request.is_repeatable:
            text = f"{death}. The request may have had its effect, so it was not repeated."
            raise HTTPError(502, text, final=True)
