"""The APIs that clients speak. Each module knows its routes, errors, stream endings and ids."""

from llamasup.plan.kinds import Kind
from llamasup.proxy.dialects import anthropic, native, ollama, openai, responses
from llamasup.proxy.dialects.base import Dialect, Route

UNKNOWN = Route("", is_for_admins=True)
USUAL_PATHS = {
    Kind.CHAT: "/v1/chat/completions",
    Kind.EMBEDDING: "/v1/embeddings",
    Kind.RERANK: "/v1/rerank",
}
_ROUTES = {
    route.path: (module.DIALECT, route)
    for module in (anthropic, native, ollama, openai, responses)
    for route in module.DIALECT.routes
}


def find_route(path: str) -> tuple[Dialect, Route]:
    """Look a decoded path up. Most routes are served both with and without /v1."""
    parent = path.rpartition("/")[0]
    for known in (path, f"/v1{path}", path.removeprefix("/v1"), f"{parent}/*"):
        if found := _ROUTES.get(known):
            return found
    return _ROUTES[parent][0] if parent in _ROUTES else native.DIALECT, UNKNOWN
