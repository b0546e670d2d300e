"""A client's request, and reading its body within bounds."""

import asyncio
import time
from urllib.parse import parse_qsl, quote, unquote

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from llamasup.plan.keys import NO_KEY
from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import find_route
from llamasup.proxy.dialects.base import Role
from llamasup.proxy.fields import NO_FIELDS, read_fields
from llamasup.proxy.http.response import Headers, HTTPError

MAX_BODY_BYTES = 100 << 20  # llama-server's own limit
MAX_TOTAL_BYTES = 1 << 30
SILENCE_SECONDS = 60
UPLOAD_SECONDS = 600
_TOO_MANY_BYTES = "Too many large requests are open. Try again soon."

HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
RESUME_HEADER = b"x-resume-tokens"  # Only with it does a worker take tokens back.
OWNER_HEADER = b"x-prompt-owner"  # A worker restores a conversation only for the same owner.
OWNER_IN_SCOPE = "llamasup.owner"  # Ray's ingress, which has seen the key, tells it to a replica.
_STREAM_ID = b"x-conversation-id"
# We have acted on these. Keys in particular must not reach a process that may log them.
_NOT_FORWARDED = HOP_BY_HOP | {
    *(b"host", b"content-length", b"expect", b"authorization", b"x-api-key", b"origin"),
    *(RESUME_HEADER, OWNER_HEADER, _STREAM_ID),
}


class ByteBudget:
    """The bytes that all requests' bodies and streams' transcripts may hold together."""

    def __init__(self) -> None:
        self._held = 0

    @property
    def free(self) -> int:
        return MAX_TOTAL_BYTES - self._held

    def take(self, size: int) -> bool:
        if fits := size <= self.free:
            self._held += size
        return fits

    def give_back(self, size: int) -> None:
        self._held -= size


class Request:
    def __init__(self, scope: Scope, receive: Receive, prefix: str) -> None:
        self.scope = scope
        self.receive = receive
        self.method: str = scope.get("method", "GET")
        self.is_websocket = scope["type"] == "websocket"
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.query: bytes = scope["query_string"]
        full_path = _raw_path(scope)
        self.has_prefix = f"{full_path}/".startswith(f"{prefix}/") or not prefix
        self._set_path(full_path.removeprefix(prefix) or "/")
        self.body, self.fields = b"", NO_FIELDS
        self.client: str = (scope.get("client") or ("",))[0]  # empty on a Unix socket
        self.key = NO_KEY  # The guard finds it.

    @property
    def target(self) -> bytes:
        return self.path.encode("latin-1") + (b"?" + self.query if self.query else b"")

    @property
    def forwarded_headers(self) -> Headers:
        headers = self.scope["headers"]
        kept = [one for one in headers if one[0] not in _NOT_FORWARDED and one[0][:4] != b"sec-"]
        # Only the one that was checked, since it ends any other stream of that id.
        return [*kept, (_STREAM_ID, self.headers[_STREAM_ID])] if self.is_resumable else kept

    @property
    def owner(self) -> bytes:
        """Whose saved conversations it may use. Keys without a name are one owner."""
        owner: bytes | None = self.scope.get(OWNER_IN_SCOPE)
        return owner or b"key-" + (self.key.name or "").encode().hex().encode()

    @property
    def conversation(self) -> bytes | None:
        """The id under which the worker keeps a stream, so that its client can resume it."""
        return self.headers.get(_STREAM_ID)

    @property
    def streams(self) -> bool:
        return self.kind is Kind.CHAT and self.fields.stream is True

    @property
    def is_resumable(self) -> bool:
        """Whether the worker goes on with it when its client has left."""
        return self.streams and bool(self.conversation)

    @property
    def stream_ids(self) -> list[str]:
        """The resumable streams that it starts, reads, ends or looks up."""
        if self.is_resumable:
            return [self.headers[_STREAM_ID].decode(errors="replace")]
        if self.route.role is Role.RESUME:
            return [one for name, one in self._parameters() if name == "conv_id"]
        listed = self.fields.conversation_ids if self.route.role is Role.LOOKUP else None
        return [one for one in listed if isinstance(one, str)] if isinstance(listed, list) else []

    @property
    def is_repeatable(self) -> bool:
        if self.method in ("GET", "HEAD"):
            return self.route.role is not Role.FETCH
        return self.method == "POST" and self.route.is_pure

    @property
    def choices(self) -> int:
        return max(self._number("n_cmpl") or self._number("n") or 1, 1)

    @property
    def slot(self) -> int | None:
        """The slot that it names, if any."""
        return None if (slot := self._number("id_slot")) == -1 else slot

    @property
    def model_name(self) -> object:
        return self.parameter("model") or self.fields.model

    @property
    def may_load(self) -> bool:
        """Whether its model may be loaded for it. The router's clients can say no."""
        return self.parameter("autoload") in (None, "true", "1")

    def parameter(self, name: str) -> str | None:
        return dict(self._parameters()).get(name) if self.query else None

    async def read_body(self, budget: ByteBudget) -> None:
        """Read it whole, so that it can be sent again and a client's leaving is seen.

        The length of `body` is taken from the budget, and is the caller's to give back.
        """
        _check_size(int(self.headers.get(b"content-length", 0)))
        if self.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            raise HTTPError(
                415, "The request's body is compressed (Content-Encoding). Send it as it is."
            )
        pieces: list[bytes] = []
        size, more = 0, True
        deadline = time.monotonic() + UPLOAD_SECONDS
        try:
            while more:
                message = await self._receive_before(deadline)
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                piece, more = message.get("body", b""), message.get("more_body", False)
                _check_size(size + len(piece))
                if not budget.take(len(piece)):
                    raise HTTPError(503, _TOO_MANY_BYTES)
                pieces.append(piece)
                size += len(piece)
        except BaseException:
            budget.give_back(size)
            raise
        await self._set_body(b"".join(pieces))

    async def replace_body(self, body: bytes, budget: ByteBudget) -> None:
        if not budget.take(len(body) - len(self.body)):
            raise HTTPError(503, _TOO_MANY_BYTES)
        await self._set_body(body)

    async def redirect(self, path: str, body: bytes, budget: ByteBudget) -> None:
        """Become another request. The client's headers were for the old one, and are dropped."""
        self._set_path(path)
        self.headers = {b"content-type": b"application/json"}
        self.scope = {**self.scope, "headers": list(self.headers.items())}
        await self.replace_body(body, budget)

    async def wait_for_disconnect(self) -> None:
        """Return when the client leaves. After the body, nothing else can arrive."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    def _parameters(self) -> list[tuple[str, str]]:
        return parse_qsl(self.query.decode(errors="replace"))

    def _number(self, name: str) -> int | None:
        """Read a field from where the worker reads it."""
        value, extra = getattr(self.fields, name), self.fields.extra_params
        if self.dialect.has_extra_params and isinstance(extra, dict):
            value = extra.get(name, value)
        return int(value) if isinstance(value, int | float) else None

    def _set_path(self, path: str) -> None:
        self.path = path  # still encoded as the client sent it
        self.dialect, self.route = find_route(unquote(path))
        self.kind = self.route.kind if self.method == "POST" else None  # None if it takes no slot

    async def _set_body(self, body: bytes) -> None:
        self.body = body
        self.fields = await read_fields(body, self.headers.get(b"content-type", b""))

    async def _receive_before(self, deadline: float) -> Message:
        try:
            async with asyncio.timeout(min(SILENCE_SECONDS, deadline - time.monotonic())):
                return await self.receive()
        except TimeoutError:
            raise HTTPError(408, "The request's body came too slowly. Send it again.") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPError(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send less.")


def _raw_path(scope: Scope) -> str:
    """Return the path below a mount, undecoded, so that we and the worker read it alike."""
    raw = scope.get("raw_path")
    path: str = raw.decode("latin-1") if raw else quote(scope["path"])
    root = scope.get("root_path")
    if root and unquote(path).startswith(root):
        return "/" + "".join(path.split("/", root.count("/") + 1)[root.count("/") + 1 :])
    return path
