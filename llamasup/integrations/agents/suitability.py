"""What would keep an agent from working with a model. Its own errors would not name the cause."""

from llamasup.client.client import Client
from llamasup.errors import RequestError
from llamasup.integrations.agents.settings import Agent
from llamasup.integrations.agents.target import Target


async def shortcomings(agent: Agent, target: Target, client: Client) -> list[str]:
    name, model, found = agent.name, target.model, []
    if agent.calls_tools and not target.takes_tools:
        found.append(
            f"The chat template of {model} takes no tools, so {name} can neither read nor edit "
            "files. Serve a model that was trained for tools, or set chat-template-file."
        )
    if agent.sends_several_system_messages and await _refuses_two_system_messages(model, client):
        found.append(
            f"The chat template of {model} refuses a second system message, which every request "
            f"of {name} has. Set chat-template-file to one that allows it, or use another agent."
        )
    if target.context < agent.least_context:
        found.append(
            f"{model} has {target.context} tokens of context for a request, and {name} needs "
            f"about {agent.least_context}. Raise its ctx-size, which the slots may share."
        )
    return found


async def _refuses_two_system_messages(model: str, client: Client) -> bool:
    messages = [{"role": role, "content": "Hello"} for role in ("developer", "developer", "user")]
    try:
        body = {"model": model, "input": messages}
        await client.request("POST", "/v1/responses/input_tokens", json=body)
    except RequestError as error:
        return error.status in (400, 500)  # Any other says nothing of the template.
    return False
