"""A record of each request: those that are open, the last that ended, and totals by key."""

import itertools
import time
from collections import Counter, deque

from llamasup.conversation.usage import Counts
from llamasup.plan.keys import Key
from llamasup.proxy.http.response import ResponseWriter
from llamasup.proxy.records.cache_note import cache_note
from llamasup.proxy.relay.answer import Answer
from llamasup.proxy.relay.attempts import Attempts
from llamasup.proxy.request import Request
from llamasup.proxy.routing import ModelInfo
from llamasup.request_record import CLIENT_LEFT, KeyUsage, RequestRecord

KEPT_RECORDS = 1000


class Trace:
    """One request while it is open. The app fills it in as the request gets on."""

    def __init__(self, request: Request, writer: ResponseWriter) -> None:
        self.request = request
        self.writer = writer
        self.time = time.time()
        self.is_for_a_model = False
        self.model: ModelInfo | None = None
        self.arrived = 0.0  # when its body was whole, on the monotonic clock
        self.attempts: Attempts | None = None
        self.error = 0  # the status of the error that ended it

    @property
    def status(self) -> int:
        return self.error or (self.writer.status if self.writer.is_finished else CLIENT_LEFT)

    def record(self, number: int | None = None) -> RequestRecord:
        """Describe it as it stands. With a number, it has ended."""
        request, writer, attempts, model = self.request, self.writer, self.attempts, self.model
        phase, counts, note = "queued", Counts(), None
        queued = loading = prompt = generating = 0.0
        if attempts:
            phase, queued, loading = attempts.upstream.waits()
            if writer.status == 200:
                counts = attempts.sink.counts
                note = cache_note(counts, attempts.asked.chat, request.size)
            if leased_at := attempts.upstream.leased_at:
                working = max(time.monotonic() - self.arrived - queued - loading, 0)
                if counts.generating_seconds is not None:
                    generating = min(counts.generating_seconds, working)
                elif attempts.asked.streams and writer.has_answer:
                    generating = max(working - (writer.answered_at - leased_at), 0)
                prompt = working - generating
        return RequestRecord(
            number=number,
            time=round(self.time, 3),
            key=request.key.name,
            client=request.client,
            model=model.served_by if model else None,
            preset=model.name if model and model.is_preset else None,
            route=request.path[:100],
            status=self.status if number else None,
            phase="ended" if number else phase,
            queued_seconds=round(queued, 4),
            loading_seconds=round(loading, 4),
            prompt_seconds=round(prompt, 4),
            generating_seconds=round(generating, 4),
            input_tokens=counts.input,
            cached_tokens=counts.cached,
            output_tokens=(attempts and attempts.sent_tokens) or counts.output,
            retries=attempts.retries if attempts else 0,
            resumes=attempts.resumes if attempts else 0,
            note=note,
        )


class Records:
    """A key that is no admin is shown only its own."""

    def __init__(self) -> None:
        self.open: dict[Trace, None] = {}  # in the order of their arrival
        self._ended: deque[RequestRecord] = deque(maxlen=KEPT_RECORDS)
        self._usage: dict[str | None, KeyUsage] = {}
        self._numbers = itertools.count(1)

    def add(self, trace: Trace) -> RequestRecord:
        record = trace.record(next(self._numbers))
        self._ended.append(record)
        if record.key not in self._usage:
            self._usage[record.key] = KeyUsage(key=record.key)
        self._usage[record.key].add(record)
        return record

    def ended(self, viewer: Key, after: int, limit: int) -> list[RequestRecord]:
        newer = (one for one in self._ended if (one.number or 0) > after)
        return [one for one in newer if _may_see(viewer, one.key)][-limit:]

    def still_open(self, viewer: Key, limit: int) -> list[RequestRecord]:
        """List those that have had a worker first. Then keys take turns, so no flood hides one."""
        counts: Counter[str | None] = Counter()

        def rank(trace: Trace) -> int:
            if trace.attempts and trace.attempts.upstream.leased_at:
                return 0
            counts[trace.request.key.name] += 1
            return counts[trace.request.key.name]

        traces = (one for one in self.open if _may_see(viewer, one.request.key.name))
        return [one.record() for one in sorted(traces, key=rank)[:limit]]

    def usage(self, viewer: Key) -> list[KeyUsage]:
        seen = (one for one in self._usage.values() if _may_see(viewer, one.key))
        return sorted(seen, key=lambda one: (one.key is None, one.key))

    def is_answering(self, key: str | None, answer_id: object) -> bool:
        own = (one.attempts for one in self.open if one.request.key.name == key)
        ids = (one.sink.id for one in own if one and isinstance(one.sink, Answer))
        return isinstance(answer_id, str) and answer_id in ids


def _may_see(viewer: Key, owner: str | None) -> bool:
    return viewer.admin or viewer.name == owner
