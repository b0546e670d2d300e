"""What is mended in a conversation before the engine gets it, whichever dialect it came in."""

import re

from llamasup.conversation.request import SYSTEM_ROLES, ChatRequest

# Claude Code begins its system prompt with this line, whose stamp is new in each request.
_ATTRIBUTION = re.compile(r"^(x-anthropic-billing-header:.{0,500}?cch=).{5};", re.MULTILINE)


def normalise(request: ChatRequest, *, is_patched: bool) -> None:
    _steady_the_attribution(request)
    if not is_patched:
        _offer_only_the_named_tool(request)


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
