"""What a conversation asks for, and the engine would pass over in silence."""

from llamasup.conversation.decoding import InvalidRequest, Json
from llamasup.conversation.request import ChatRequest
from llamasup.conversation.schemas import ignored_keywords

_NO_TOOLS = "its chat template has no place for tools"
_USE_A_TEMPLATE = "Use a model that was trained for tools, or give one with --chat-template-file."


def unenforced_keywords(body: Json) -> dict[str, str]:
    keywords = ignored_keywords(body.get("response_format"), body.get("json_schema"))
    return {
        f"schema.{one}": "The grammar cannot enforce it, so check the answer." for one in keywords
    }


def unseen_tools(request: ChatRequest) -> dict[str, str]:
    """Say what a request loses with a template that has no place for tools, or refuse it."""
    match request.get("tool_choice", "auto") if request.get("tools") else "none":
        case "none":
            return {}
        case "auto" | {"allowed_tools": {"mode": "auto"}}:
            return {"tools": f"The model never sees them, as {_NO_TOOLS}. {_USE_A_TEMPLATE}"}
    text = f"tool_choice demands a call, which this model cannot make: {_NO_TOOLS}."
    raise InvalidRequest(f"{text} {_USE_A_TEMPLATE}")
