"""Our own paths, and what we need to know of llama-server's routes, each without its /v1."""

import re

OWN_PREFIX = "/llamasup/"
HEALTH_PATHS = ("/health", "/v1/health")
MODEL_PREFIXES = ("/v1/models/", "/models/")
PAGE_FILES = {"": "index.html", "page.js": "page.js", "page.css": "page.css"}
PAGE_PATHS = frozenset({"/", "/llamasup", *(OWN_PREFIX + name for name in PAGE_FILES)})

CHAT = "/chat/completions"
# Their streams can be checked against a replay, and so completed.
COMPLETABLE = frozenset({CHAT, "/completions", "/completion"})
GENERATING = COMPLETABLE | {"/responses", "/messages", "/infill"}
EMBEDDING = frozenset({"/embedding", "/embeddings"})
RERANKING = frozenset({"/rerank", "/reranking"})
# Asking twice does no more than asking once. Tools, slot files and controls are not among them.
_REPEATABLE_POSTS = GENERATING | {
    *(*EMBEDDING, *RERANKING, "/systemone"),
    *("/audio/transcriptions", "/audio/speech", "/tts"),
    *("/tokenize", "/detokenize", "/apply-template", "/lora-adapters", "/streams/lookup"),
    *(f"{CHAT}/input_tokens", "/responses/input_tokens", "/messages/count_tokens"),
}
_OTHERS = {"/props", "/slots", "/stream", "/tools", "/cors-proxy", f"{CHAT}/control"}
STATUS_FEED = "/models/sse"  # it never ends, so it is no work that anything should wait for
# The last event of a stream that was not cut. Generated text cannot match: it is JSON-escaped.
ENDING = re.compile(
    rb'^data: (\[DONE\]|\{"error":)|"stop":true|^error:'
    rb"|^event: (error|message_stop|response\.(completed|incomplete|failed))$",
    re.MULTILINE,
)


def is_repeatable(method: str, route: str) -> bool:
    if method in ("GET", "HEAD"):
        return route != "/cors-proxy"
    return method == "POST" and route in _REPEATABLE_POSTS


def is_on_the_pin(route: str) -> bool:
    return route in _REPEATABLE_POSTS or route in _OTHERS or route.startswith("/slots/")


def label(route: str) -> str:
    """For the metrics, where a client must not be able to make up new series."""
    return route if route in _REPEATABLE_POSTS else "other"
