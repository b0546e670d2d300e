"""What a named key may do, beyond choosing among its own models."""

import math
import time
from collections import defaultdict, deque

from llamasup.plan.keys import Key
from llamasup.proxy.dialects.base import Role
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.records.history import Records
from llamasup.proxy.request import Request

WINDOW_SECONDS = 60
KEPT_STREAMS = 4096  # for each key
STREAM_SECONDS = 360  # A worker keeps a stream for five minutes, and sweeps once a minute.


def require_admin(key: Key, action: str) -> None:
    if not key.admin:
        text = f"The key {key.name} is no admin, so it may not {action}. Ask an admin."
        raise HTTPError(403, text)


class Permissions:
    """This outlasts reloads, and goes by the keys' names."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._arrivals: dict[str | None, deque[float]] = defaultdict(deque)
        # By key and id: the request of a stream that runs, or the time at which one is forgotten.
        self._streams: dict[str | None, dict[int, Request | float]] = defaultdict(dict)

    def check_route(self, request: Request) -> None:
        """This needs no body, so a request that it refuses costs no memory."""
        route = request.route
        if route.is_for_admins or (route.is_posted_by_admins and request.method == "POST"):
            require_admin(request.key, f"use {request.path[:100]}")
        if request.key.requests_per_minute and (request.method == "POST" or request.is_websocket):
            self._count(request.key, request.key.requests_per_minute)

    def check_ownership(self, request: Request) -> None:
        key = request.key
        for stream in map(_conversation, request.stream_ids):
            for owner, streams in self._streams.items():
                until = streams.get(stream, -math.inf)
                if owner != key.name and (isinstance(until, Request) or until > time.monotonic()):
                    require_admin(key, "use the id of another key's stream")
            if request.is_resumable:
                self._claim(stream, request)
        is_control = request.route.role is Role.CONTROL
        if is_control and not self._records.is_answering(key.name, request.fields.id):
            require_admin(key, "control an answer that is not running for it")

    def note_end(self, request: Request) -> None:
        if request.is_resumable:
            own, stream = self._streams[request.key.name], _conversation(request.stream_ids[0])
            if own.get(stream) is request:
                own[stream] = time.monotonic() + STREAM_SECONDS

    def _count(self, key: Key, limit: int) -> None:
        arrivals, now = self._arrivals[key.name], time.monotonic()
        while arrivals and arrivals[0] <= now - WINDOW_SECONDS:
            arrivals.popleft()
        if len(arrivals) >= limit:
            seconds = math.ceil(arrivals[-limit] + WINDOW_SECONDS - now)
            text = f"The key {key.name} may send {limit} requests a minute."
            raise HTTPError(429, f"{text} Try again in {seconds} s.", retry_after=seconds)
        arrivals.append(now)

    def _claim(self, stream: int, request: Request) -> None:
        for streams in self._streams.values():
            streams.pop(stream, None)
        own = self._streams[request.key.name]
        own[stream] = request
        if len(own) > KEPT_STREAMS:
            del own[next(iter(own))]


def _conversation(stream_id: str) -> int:
    """llama-server finds "ID::MODEL" too for a look-up of ID, so those have one owner."""
    return hash(stream_id.partition("::")[0].rstrip(":"))
