"""What we need to know of llama-server's routes, each without its /v1."""

CHAT = "/chat/completions"
# Their streams can be checked against a replay, and so completed.
COMPLETABLE = frozenset({CHAT, "/completions", "/completion"})
GENERATING = COMPLETABLE | {"/responses", "/messages", "/infill"}
# Asking twice does no more than asking once. Tools, slot files and controls are not among them.
_REPEATABLE_POSTS = GENERATING | {
    *("/embedding", "/embeddings", "/rerank", "/reranking", "/systemone"),
    *("/audio/transcriptions", "/audio/speech", "/tts"),
    *("/tokenize", "/detokenize", "/apply-template", "/lora-adapters", "/streams/lookup"),
    *(f"{CHAT}/input_tokens", "/responses/input_tokens", "/messages/count_tokens"),
}
STATUS_FEED = "/models/sse"  # it never ends, so it is no work that anything should wait for
# One of these is in the last event of every stream that was not cut.
ENDINGS = (
    *(b"[DONE]", b'"stop":true', b"message_stop", b"error"),
    *(b"response.completed", b"response.incomplete", b"response.failed"),
)


def is_repeatable(method: str, route: str) -> bool:
    if method in ("GET", "HEAD"):
        return route != "/cors-proxy"
    return method == "POST" and route in _REPEATABLE_POSTS
