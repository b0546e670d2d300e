"""One request, from its first attempt to its whole answer or an error that says why."""

import asyncio
import random

from llamasup.events import Level, Listener, Notice
from llamasup.proxy.backend import Upstream
from llamasup.proxy.replay import RANDOM_SEEDS, Replay, with_seed
from llamasup.proxy.request import ByteBudget, Request
from llamasup.proxy.response import HTTPError, ResponseWriter
from llamasup.proxy.routing import ModelInfo
from llamasup.proxy.stream import Passthrough, Transcript
from llamasup.spec.kinds import Kind
from llamasup.supervisor.connection import Cut
from llamasup.supervisor.queue import QUARANTINE_DEATHS

PING_SECONDS = 2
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
        self._body = [request.body]  # as the worker gets it, which may be with our seed
        self._transcript: Transcript | None = None
        self._pings: asyncio.Task[None] | None = None
        # A new worker's buffer would not match the offsets that a resuming client asks for.
        if request.streams and request.dialect.chunks and model.replay and not request.is_resumable:
            self._transcript = Transcript(budget)
            self._fix_the_seed()

    async def run(self) -> None:
        answered = False
        try:
            deaths = 0
            while not await self._attempt():
                deaths += 1
                self._check_for_another_attempt(await self.upstream.explain_cut(), deaths)
                if self._writer.started and not self._pings:
                    self._pings = asyncio.create_task(self._keep_alive())
            answered = True
            if self._pings:
                self._emit(Notice(COMPLETED, model=self._model.name))
        except HTTPError as error:
            text = f"A request failed: {error}"
            self._emit(Notice(text, Level.WARNING, model=self._model.name))
            raise
        finally:
            self.upstream.close(answered=answered)
            if self._pings:
                self._pings.cancel()
            if self._transcript:
                self._transcript.close()

    def _fix_the_seed(self) -> None:
        """Choose the seed ourselves, so that a replay can have the same one."""
        fields = self._request.fields
        is_random = (self._model.seed if fields.seed is None else fields.seed) in RANDOM_SEEDS
        # One seed would give equal prompts equal answers.
        if is_random and not (self._request.route.takes_prompts and fields.prompts > 1):
            self._body = with_seed(self._request.body, _SEEDS.getrandbits(31))

    async def _attempt(self) -> bool:
        """Return whether the client now has its whole answer."""
        sink = self._sink()
        try:
            sink.start(*await self.upstream.send(self._body))
            # The answer to a HEAD has the length of a body that never comes.
            if is_last := self._request.method == "HEAD":
                await sink.write(b"", last=True)
            while not is_last:
                data, is_last = await self.upstream.read()
                await sink.write(data, last=is_last)
        except Cut:
            return False
        return True

    def _sink(self) -> Passthrough | Replay:
        request = self._request
        if self._writer.started:
            assert self._transcript is not None
            return Replay(self._writer, request.dialect, self._transcript)
        must_end_well = request.kind is Kind.CHAT and not request.is_resumable
        return Passthrough(self._writer, request.dialect, self._transcript, must_end_well)

    def _check_for_another_attempt(self, death: str, deaths: int) -> None:
        if deaths > QUARANTINE_DEATHS:
            self.upstream.blame()
            text = f"{death}, {deaths} times in a row. This request may be the cause."
            raise HTTPError(502, text, final=True)
        if self._writer.started:
            if self._transcript is None or self._transcript.data is None:
                raise HTTPError(502, f"{death}, and this stream cannot be replayed. Ask again.")
        elif not self._request.is_repeatable:
            text = f"{death}. The request may have had its effect, so it was not repeated."
            raise HTTPError(502, text, final=True)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self._writer.ping()
