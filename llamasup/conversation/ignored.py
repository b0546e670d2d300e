"""What a conversation asks for, and the engine would pass over in silence."""

from llamasup.conversation.decoding import InvalidRequest
from llamasup.conversation.request import ChatRequest


def unseen_tools(request: ChatRequest) -> dict[str, str]:
    """Refuse tools, for a template that has no place for them."""
    if request.get("tools") and request.get("tool_choice") != "none":
        raise InvalidRequest(
            "This model would never see the request's tools: its chat template has no place for "
            "tools. Use a model that was trained for them, or give one with --chat-template-file."
        )
    return {}
