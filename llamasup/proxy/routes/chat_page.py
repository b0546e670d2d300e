"""What is served at `/`: the files of upstream's chat page, unless a worker has a page."""

import functools
import os
import re
from pathlib import Path
from urllib.parse import quote

from starlette.types import Message

from llamasup.binary.capabilities import Capability
from llamasup.plan.fleet import FleetSpec
from llamasup.proxy.backend.interface import Handler
from llamasup.proxy.http.response import HTTPError, ResponseWriter
from llamasup.proxy.request import Request

# No part starts with a dot, so none leads out of the folder. The API's routes have no extension.
_FILE = re.compile(r"(/[\w-][\w.-]*)+\.\w+", re.ASCII)
_HEADERS = [
    (b"cross-origin-embedder-policy", b"require-corp"),  # These two are as in llama-server.
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


def page_file(folder: Path | None, path: str) -> Path | None:
    """Return the file of the built page that has this URL path, if there is one."""
    path = "/index.html" if path == "/" else path
    if not (folder and _FILE.fullmatch(path)):
        return None
    file = folder / path[1:]
    return file if os.access(file, os.R_OK) and file.is_file() else None


def is_wanted(spec: FleetSpec) -> bool:
    """--no-ui is an option of a model, so the page stays while any model is without it."""
    return any(model.replicas[0].options.ui is not False for model in spec.models)


def worker_has_page(spec: FleetSpec) -> bool:
    """A binary that we did not build is taken to have one built in."""
    if not (model := spec.catch_all):
        return False
    options, binary = model.replicas[0].options, model.replicas[0].binary
    is_built_in = Capability.KNOWN_ROUTES not in binary.capabilities and options.ui is not False
    return bool(options.path) or is_built_in


def handler(spec: FleetSpec, request: Request) -> Handler | None:
    """Take a GET or a HEAD. Return None if it is a worker's to answer."""
    is_root = request.path == "/"
    if is_root and request.method == "HEAD":
        return _show_life
    if worker_has_page(spec):
        return None
    file = page_file(spec.access.chat_page, request.path)
    if is_root:
        if spec.access.prefix and not request.scope["path"].endswith("/"):
            return _add_slash
        if not (file and is_wanted(spec)):
            return lead_to_status_page
    if file is None:
        return None
    if is_wanted(spec):
        return functools.partial(_send, file)
    if file.name == "service-worker.js":
        # A browser would go on showing its stored copy. The page's sw.js removes that.
        return functools.partial(_send, file.with_name("sw.js"))
    return _turned_off  # The guard has asked for no key, so this must not reach a worker.


async def lead_to_status_page(_: Request, writer: ResponseWriter) -> None:
    # Relative, so that it holds behind a prefix, a mount or another proxy.
    await writer.whole(307, b"", [(b"location", b"llamasup/")])


async def _show_life(_: Request, writer: ResponseWriter) -> None:
    """The `ollama` command asks this first, and takes anything but 200 for no server."""
    await writer.whole(200, b"", kind="text/html; charset=utf-8")


async def _add_slash(request: Request, writer: ResponseWriter) -> None:
    """The page's links are relative, and would otherwise miss the prefix."""
    last = quote(request.scope["path"].rpartition("/")[2]).encode()
    await writer.whole(307, b"", [(b"location", b"./" + last + request.target(request.path))])


async def _turned_off(_: Request, __: ResponseWriter) -> None:
    raise HTTPError(404, "The chat page is turned off. Leave out --no-ui to get it.")


async def _send(file: Path, request: Request, writer: ResponseWriter) -> None:
    from starlette.staticfiles import StaticFiles  # Only here, to keep the start short.

    # These files have a hash of their content in their names.
    is_immutable = request.path.startswith("/_app/immutable/")
    caching = b"public, max-age=31536000, immutable" if is_immutable else b"no-cache"

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [*message["headers"], *_HEADERS, (b"cache-control", caching)]
            await writer.start(message["status"], headers)
        else:
            await writer.write(message["body"], last=not message.get("more_body"))

    # A scope of our own, so that Starlette sends only the two kinds of message above.
    scope = {"type": "http", "method": request.method, "headers": request.scope["headers"]}
    response = StaticFiles().file_response(file, file.stat(), scope)
    await response(scope, request.receive, send)
