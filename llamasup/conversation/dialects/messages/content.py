"""The system prompt and the messages of a Messages request, as a chat's messages."""

from typing import cast

import msgspec

from llamasup.conversation.decoding import Json, read, to_json, unsupported
from llamasup.conversation.dialects.files import NO_FILES, ONLY_TEXT_FILES
from llamasup.conversation.dialects.turns import Turns, as_text_if_possible
from llamasup.conversation.request import Part, image_part, text_part

_Content = str | list[Json] | None


class _Message(msgspec.Struct):
    role: str
    content: _Content = None


class _Call(msgspec.Struct):
    id: str
    name: str
    input: object = {}


class _Result(msgspec.Struct):
    tool_use_id: str
    content: str | list[Json] | Json | None = None
    is_error: bool | None = None


class _Source(msgspec.Struct):
    type: str
    media_type: str = "image/jpeg"
    data: str = ""
    url: str = ""
    content: _Content = None


class _Document(msgspec.Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(msgspec.Struct):
    source: str
    title: str
    content: list[Json]


def read_conversation(system: object, messages: object, ignored: dict[str, str]) -> list[Json]:
    reader = _Reader(ignored)
    if system is not None:
        prompt = as_text_if_possible(reader.parts(read(system, _Content, "system"), "system"))
        reader.turns.say("system", [text_part(prompt)] if isinstance(prompt, str) else prompt)
    for number, message in enumerate(read(messages, list[Json], "messages")):
        reader.turns.end_message()
        reader.add_message(message, f"messages[{number}]")
    return reader.turns.messages()


class _Reader:
    def __init__(self, ignored: dict[str, str]) -> None:
        self.turns = Turns()
        self._ignored = ignored

    def add_message(self, given: Json, at: str) -> None:
        message = read(given, _Message, at)
        if isinstance(message.content, str):
            self.turns.say(message.role, [text_part(message.content)])
        else:
            for number, block in enumerate(message.content or ()):
                self._add_block(message.role, block, f"{at}.content[{number}]")
        if len(given) > 2:
            further = given.keys() - {"role", "content"}
            fields = {name: given[name] for name in further if given[name] is not None}
            self.turns.say(message.role, (), fields)

    def _add_block(self, role: str, block: Json, at: str) -> None:
        """The calls and results of Anthropic's own tools are shown like any others."""
        kind = read(block.get("type"), str, f"{at}.type")
        if kind.endswith("tool_use"):
            call = read(block, _Call, at)
            self.turns.call(call.id, call.name, to_json(call.input))
        elif kind.endswith("tool_result"):
            result = read(block, _Result, at)
            content = [result.content] if isinstance(result.content, dict) else result.content
            parts = self.parts(content, f"{at}.content")
            # No template has a place for the flag, and the model has to know.
            self.turns.result(
                result.tool_use_id, [text_part("Error:")] * bool(result.is_error) + parts
            )
        elif kind == "thinking":
            self.turns.think(read(block.get("thinking"), str, f"{at}.thinking"))
        elif kind != "redacted_thinking":  # Only Anthropic can read that.
            self.turns.say(role, self._parts_of(block, at))

    def parts(self, content: _Content, at: str) -> list[Part]:
        if isinstance(content, str):
            return [text_part(content)]
        blocks = enumerate(content or ())
        return [part for number, one in blocks for part in self._parts_of(one, f"{at}[{number}]")]

    def _parts_of(self, block: Json, at: str) -> list[Part]:
        match block.get("type"):
            case "text":
                return [text_part(read(block.get("text"), str, f"{at}.text"))]
            case "image":
                return [_image(read(block.get("source"), _Source, f"{at}.source"), f"{at}.source")]
            case "document":
                self._note_citations(block)
                return self._document(read(block, _Document, at), f"{at}.source")
            case "search_result":
                self._note_citations(block)
                found = read(block, _SearchResult, at)
                head = map(text_part, (found.title, found.source))
                return [*head, *self.parts(found.content, f"{at}.content")]
            case "web_fetch_result":
                page = read(block.get("content"), Json, f"{at}.content")
                return [text_part(str(block.get("url"))), *self._parts_of(page, f"{at}.content")]
            case "tool_reference":
                name = read(block.get("tool_name"), str, f"{at}.tool_name")
                return [{"type": "tool_reference", "name": name}]
            case "image_url" | "input_audio":  # These are the chat API's.
                return [cast(Part, block)]
            case "container_upload":
                raise unsupported(f"{at}.file_id", NO_FILES)
        # Any other block is a tool's report, which a model can read as it is.
        shown = (name for name in block if not name.startswith(("encrypted_", "cache_control")))
        return [text_part(to_json({name: block[name] for name in shown}))]

    def _document(self, document: _Document, at: str) -> list[Part]:
        source = document.source
        if source.type not in ("text", "content"):
            raise unsupported(at, NO_FILES if source.type == "file" else ONLY_TEXT_FILES)
        head = [text_part(text) for text in (document.title, document.context) if text]
        return head + self.parts(source.content or source.data, f"{at}.content")

    def _note_citations(self, block: Json) -> None:
        if block.get("citations") == {"enabled": True}:
            self._ignored["citations"] = "An answer has none. Ask for its sources in the prompt."


def _image(source: _Source, at: str) -> Part:
    if source.type == "base64":
        return image_part(f"data:{source.media_type};base64,{source.data}")
    if source.type == "url":
        return image_part(source.url)
    raise unsupported(at, NO_FILES)
