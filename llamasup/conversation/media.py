"""Finding the media that a request would make the engine fetch."""

from llamasup.conversation.decoding import Json

_LISTS = ("messages", "input", "content", "query", "documents", "texts")
_MEDIA = ("image_url", "input_audio", "input_video", "video_url", "image")


def has_a_url_to_fetch(body: Json) -> bool:
    todo: list[object] = [body]
    while todo:
        if isinstance(node := todo.pop(), list):
            todo += node
        elif isinstance(node, dict):
            if any(_is_fetched(node[key]) for key in _MEDIA if key in node):
                return True
            todo += [node[key] for key in _LISTS if key in node]
    return False


def _is_fetched(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_is_fetched, value))
    return isinstance(value, str) and value.startswith("http")
