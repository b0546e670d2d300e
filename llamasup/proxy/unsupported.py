"""What a request may ask for and llama-server would pass over in silence."""

from llamasup.proxy.fields import beginning
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.request import Request
from llamasup.proxy.schemas import ignored_keywords

RESUME_FIELD = "resume_tokens"
IGNORED_HEADER = b"x-llamasup-ignored"
PULL = "To download one, run `llamasup pull hf:OWNER/REPO` on the server."
REMOVE = "To delete one, run `llamasup rm NAME` on the server."
_NO_TOOLS = "its chat template has no place for tools"
_USE_A_TEMPLATE = "Use a model that was trained for tools, or give one with --chat-template-file."


def not_over_http(advice: str) -> HTTPError:
    return HTTPError(501, f"No route adds or removes a model. {advice}", final=True)


def refuse_unsupported(request: Request) -> None:
    fields, extra = request.fields, request.fields.extra_params
    if fields.resume_tokens or (isinstance(extra, dict) and RESUME_FIELD in extra):
        raise HTTPError(400, f'"{RESUME_FIELD}" is reserved for llamasup. Leave it out.')
    for field in request.route.unsupported:
        if field.is_refused and field.is_asked_by(getattr(fields, field.name)):
            raise HTTPError(400, f'"{field.name}" is not supported. {field.advice}')


def ignored(request: Request, *, has_tools: bool) -> dict[str, str]:
    """Return what the answer does without, and why. `has_tools` is of the model's template."""
    fields, route = request.fields, request.route
    found = {
        field.name + field.part: field.advice
        for field in route.unsupported
        if field.is_asked_by(getattr(fields, field.name))
    }
    schemas = (fields.response_format, fields.json_schema, fields.text, fields.output_config)
    for keyword in ignored_keywords(*schemas) if any(schemas) else ():
        found[f"schema.{keyword}"] = "The grammar cannot enforce it, so check the answer."
    if not (route.foreign_tool and (tools := beginning(fields.tools)) and isinstance(tools, list)):
        return found
    if not has_tools and (mode := _mode(fields.tool_choice)) != "none":
        if mode != "auto":
            text = f"tool_choice demands a call, which this model cannot make: {_NO_TOOLS}."
            raise HTTPError(400, f"{text} {_USE_A_TEMPLATE}")
        return found | {"tools": f"The model never sees them, as {_NO_TOOLS}. {_USE_A_TEMPLATE}"}
    if any(isinstance(tool, dict) and route.foreign_tool(tool) for tool in tools):
        found["built-in tools"] = "Only tools with a JSON schema of their own work."
    return found


def _mode(tool_choice: object) -> object:
    """Return "auto" or "none", or anything else for a choice that demands a call."""
    if not isinstance(tool_choice, dict):
        return tool_choice or "auto"
    allowed = tool_choice.get("allowed_tools", tool_choice)
    return (isinstance(allowed, dict) and allowed.get("mode")) or tool_choice.get("type")
