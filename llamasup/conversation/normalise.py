"""What is mended in a conversation before the engine gets it, whichever dialect it came in."""

import re

from llamasup.conversation.call_or_format import may_call
from llamasup.conversation.decoding import InvalidRequest
from llamasup.conversation.request import SYSTEM_ROLES, ChatRequest, text_part

# Claude Code begins its system prompt with this line, whose stamp is new in each request.
_ATTRIBUTION = re.compile(r"^(x-anthropic-billing-header:.{0,500}?cch=).{5};", re.MULTILINE)
# The chat page offers these to every model, without its user having asked for them.
_OF_THE_CHAT_PAGE = {"get_datetime", "get_info", "read_media", "run_javascript", "search_chats"}


def normalise(request: ChatRequest, *, is_patched: bool) -> None:
    _steady_the_attribution(request)
    if not is_patched:
        _offer_only_the_named_tool(request)
        _suit_an_older_server(request)


def _steady_the_attribution(request: ChatRequest) -> None:
    """Otherwise no turn could reuse anything of the prompt cache."""
    for message in request["messages"]:
        if message["role"] not in SYSTEM_ROLES:
            continue
        if isinstance(content := message.get("content") or [], str):
            message["content"] = _steady(content)
        else:
            for part in (one for one in content if "text" in one):
                part["text"] = _steady(part["text"])


def _steady(text: str) -> str:
    return _ATTRIBUTION.sub(r"\1fffff;", text) if "cch=" in text else text


def _offer_only_the_named_tool(request: ChatRequest) -> None:
    """A stock server takes a choice that names a tool for "auto"."""
    match request.get("tool_choice"):
        case {"function": {"name": name}}:
            if named := [
                one for one in request.get("tools", ()) if one["function"]["name"] == name
            ]:
                request.update({"tools": named, "tool_choice": "required"})
                request["parallel_tool_calls"] = False


def _suit_an_older_server(request: ChatRequest) -> None:
    """It needs each tool's description, and knows no part that refers to a tool."""
    for tool in request.get("tools", ()):
        tool["function"].setdefault("description", "")
    for message in request["messages"]:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [
                text_part(f"The tool {one.get('name')} is available.")
                if one["type"] == "tool_reference"
                else one
                for one in parts
            ]


def refuse_unseen_tools(request: ChatRequest) -> None:
    """For a template that has no place for tools, which the engine would drop in silence."""
    names = {tool["function"]["name"] for tool in request.get("tools", ())}
    is_the_pages = request.get("tool_choice", "auto") == "auto" and names <= _OF_THE_CHAT_PAGE
    if may_call(request) and not is_the_pages:
        raise InvalidRequest(
            "This model would never see the request's tools: its chat template has no place for "
            "tools. Use a model that was trained for them, or give one with --chat-template-file."
        )
