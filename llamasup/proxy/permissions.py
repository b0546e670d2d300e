"""What a named key may do, beyond choosing among its own models."""

import math
import time
from collections import defaultdict, deque

from llamasup.conversation.media import has_a_url_to_fetch
from llamasup.plan.keys import Key
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.records.history import Records
from llamasup.proxy.request import Request
from llamasup.proxy.routes.table import Role
from llamasup.proxy.worker_request import WorkerRequest

WINDOW_SECONDS = 60


def require_admin(key: Key, action: str) -> None:
    if not key.admin:
        text = f"The key {key.name} is no admin, so it may not {action}. Ask an admin."
        raise HTTPError(403, text)


class Permissions:
    """This outlasts reloads, and goes by the keys' names."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._arrivals: dict[str | None, deque[float]] = defaultdict(deque)

    def check_route(self, request: Request) -> None:
        """This needs no body, so a request that it refuses costs no memory."""
        route = request.route
        if route.is_for_admins or (route.is_posted_by_admins and request.method == "POST"):
            require_admin(request.key, f"use {request.path[:100]}")
        if request.key.requests_per_minute and (request.method == "POST" or request.is_websocket):
            self._count(request.key, request.key.requests_per_minute)

    def check_fields(self, asked: WorkerRequest) -> None:
        request = asked.client
        key, answer_id = request.key, request.fields.get("id")
        if not key.admin and has_a_url_to_fetch(asked.fields):
            raise HTTPError(
                403, "Only an admin may have the server fetch a URL. Send it as base64."
            )
        if request.route.role is Role.CONTROL and not self._records.is_answering(
            key.name, answer_id
        ):
            require_admin(key, "control an answer that is not running for it")

    def _count(self, key: Key, limit: int) -> None:
        arrivals, now = self._arrivals[key.name], time.monotonic()
        while arrivals and arrivals[0] <= now - WINDOW_SECONDS:
            arrivals.popleft()
        if len(arrivals) >= limit:
            seconds = math.ceil(arrivals[-limit] + WINDOW_SECONDS - now)
            text = f"The key {key.name} may send {limit} requests a minute."
            raise HTTPError(429, f"{text} Try again in {seconds} s.", retry_after=seconds)
        arrivals.append(now)
