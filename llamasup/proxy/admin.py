"""The routes that we answer ourselves. None of them takes a path, an argv or a binary."""

import dataclasses
import mimetypes
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import TypeVar
from urllib.parse import unquote

from llamasup.errors import InputError, LlamasupError
from llamasup.events import State
from llamasup.options import readers
from llamasup.proxy import metrics, routes
from llamasup.proxy.listing import model_entry, model_list
from llamasup.proxy.relay import Request
from llamasup.proxy.reply import Refusal, Reply
from llamasup.proxy.routing import named
from llamasup.proxy.status import log_entry, model_status, status
from llamasup.supervisor.fleet import Changes, Fleet
from llamasup.supervisor.gate import Unavailable
from llamasup.supervisor.journal import KEPT_WORKER_LINES, Journal

Result = TypeVar("Result")
Handler = Callable[[Request, Reply], Awaitable[None]]
Reload = Callable[[bool], Awaitable[Changes]]  # takes whether it is a dry run

_PAGE_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]


class Admin:
    def __init__(
        self, fleet: Fleet, journal: Journal, figures: metrics.Metrics, reload: Reload
    ) -> None:
        self._fleet = fleet
        self._journal = journal
        self._metrics = figures
        self._reload = reload
        self._gets: dict[str, Handler] = {
            **dict.fromkeys(routes.HEALTH_PATHS, self._health),
            **dict.fromkeys(("/v1/models", "/models"), self._models),
            **{routes.OWN_PREFIX + name: self._page for name in routes.PAGE_FILES},
            "/metrics": self._scrape,
            "/llamasup": self._lead_to_page,
            "/llamasup/status": self._status,
            "/llamasup/logs": self._logs,
        }
        self._posts: dict[str, Handler] = {
            "/llamasup/load": self._load,
            "/llamasup/unload": self._unload,
            "/llamasup/reload": self._reload_config,
        }

    def handler(self, request: Request) -> Handler | None:
        """None for a request that is llama-server's to answer."""
        path, reads = request.path, request.method in ("GET", "HEAD")
        if handler := (self._gets if reads or path in routes.HEALTH_PATHS else {}).get(path):
            return handler
        if path.startswith(routes.OWN_PREFIX):
            return (self._posts if request.method == "POST" else {}).get(path, self._unknown)
        if reads and path.startswith(routes.MODEL_PREFIXES) and path != routes.STATUS_FEED:
            return self._model
        return self._lead_to_page if reads and path == "/" and not self._has_chat_page() else None

    def _has_chat_page(self) -> bool:
        spec = self._fleet.only.spec.replicas[0]
        has_one = spec.options.path or (not spec.binary.manifest and spec.options.ui is not False)
        return bool(self._fleet.spec.catch_all and has_one)

    async def _health(self, _: Request, reply: Reply) -> None:
        if reason := self._fleet.why_unhealthy:
            raise Unavailable(reason)
        await reply.whole(200, b'{"status":"ok"}')

    async def _models(self, _: Request, reply: Reply) -> None:
        await self._first_load()
        await reply.json(model_list(self._fleet))

    async def _model(self, request: Request, reply: Reply) -> None:
        await self._first_load()
        model = named(self._fleet, unquote(request.route.removeprefix("/models/")))
        await reply.json(model_entry(model, self._fleet))

    async def _first_load(self) -> None:
        """`run`'s model goes by its worker's name, and clients poll for it to see it ready."""
        if self._fleet.spec.catch_all and not self._fleet.only.crew:
            with self._fleet.admit():
                model = self._fleet.only
                await model.until(lambda: model.state not in (State.WAITING, State.LOADING))

    async def _scrape(self, _: Request, reply: Reply) -> None:
        await reply.whole(200, await self._metrics.text(self._fleet), kind=metrics.CONTENT_TYPE)

    async def _page(self, request: Request, reply: Reply) -> None:
        name = routes.PAGE_FILES[request.path.removeprefix(routes.OWN_PREFIX)]
        content = resources.files("llamasup.proxy").joinpath("page", name).read_bytes()
        kind = f"{mimetypes.types_map[name[name.index('.') :]]}; charset=utf-8"
        await reply.whole(200, content, _PAGE_HEADERS, kind)

    async def _lead_to_page(self, _: Request, reply: Reply) -> None:
        # Relative, so that it holds behind a prefix, a mount or another proxy.
        await reply.whole(307, b"", [(b"location", b"llamasup/")])

    async def _status(self, _: Request, reply: Reply) -> None:
        await reply.json(status(self._fleet))

    async def _logs(self, request: Request, reply: Reply) -> None:
        name = request.parameter("model")
        model = named(self._fleet, name).spec.name if name else None
        after = _parameter(request, "after", readers.whole(0, 2**63), 0)
        limit = _parameter(request, "limit", readers.whole(1), KEPT_WORKER_LINES)
        entries = self._journal.entries(after, model)[-limit:]
        await reply.json({"entries": [log_entry(entry) for entry in entries]})

    async def _load(self, request: Request, reply: Reply) -> None:
        model = named(self._fleet, request.parameter("model"))
        await self._carry_out(model.load)
        await reply.json(model_status(model))

    async def _unload(self, request: Request, reply: Reply) -> None:
        model = named(self._fleet, request.parameter("model"))
        await self._carry_out(model.unload)
        await reply.json(model_status(model))

    async def _reload_config(self, request: Request, reply: Reply) -> None:
        dry_run = _parameter(request, "dry_run", readers.switch, False)
        changes = await self._carry_out(lambda: self._reload(dry_run))
        await reply.json(dataclasses.asdict(changes))

    async def _carry_out(self, command: Callable[[], Awaitable[Result]]) -> Result:
        with self._fleet.admit():
            try:
                return await command()
            except LlamasupError as error:
                code = 422 if isinstance(error, InputError) else 500
                raise Refusal(code, str(error), final=True) from None

    async def _unknown(self, request: Request, _: Reply) -> None:
        if request.path in self._gets or request.path in self._posts:
            method = "GET" if request.path in self._gets else "POST"
            raise Refusal(405, f"This route takes {method}.")
        raise Refusal(404, "llamasup has no such route. Its status page is at /llamasup/.")


def _parameter(
    request: Request, name: str, read: Callable[[object], Result], default: Result
) -> Result:
    try:
        return default if (value := request.parameter(name)) is None else read(value)
    except ValueError as error:
        raise Refusal(400, f"{name} {error}") from None
