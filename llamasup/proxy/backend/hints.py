"""The marks by which a request finds the replica that has its prefix in the cache."""

from llamasup.conversation.decoding import to_json
from llamasup.plan.kinds import Kind
from llamasup.proxy.routes.table import Role
from llamasup.proxy.worker_request import WorkerRequest
from llamasup.supervisor.queue.affinity import Hint

PREFIX_LENGTHS = (4096, 1024, 256, 64)  # in characters; a shorter prefix is cheap to read again


def hint_for(asked: WorkerRequest) -> Hint:
    if asked.route.role in (Role.SLOTS, Role.SLOT_ACTION):
        return Hint((hash("slots"),), binding=True)  # A slot's number must always mean one slot.
    # Another owner's prefix is of no use to it, and the replica that it gets must not betray one.
    owner, conversation = asked.client.owner, asked.client.conversation
    marks = [hash((owner, conversation))] if conversation else []
    if asked.kind is Kind.CHAT:
        setting, opening = _opening(asked)
        lengths = [length for length in PREFIX_LENGTHS if length <= len(opening)] or [len(opening)]
        marks += [hash((owner, setting, opening[:length])) for length in lengths]
    return Hint(tuple(marks))


def _opening(asked: WorkerRequest) -> tuple[int, str]:
    """Return a digest of a conversation's setting, and its first words. All its turns repeat both.

    The system prompt alone is no mark, as it would send every conversation to one replica.
    """
    setting, opening = [], asked.fields.get("prompt")
    for message in asked.chat["messages"] if asked.chat else ():
        if message["role"] == "user":
            opening = message.get("content")
            break
        setting.append(message)
    return hash(to_json(setting)), opening if isinstance(opening, str) else to_json(opening)
