"""OpenAI's embeddings. The engine speaks it, but would take OpenAI's token ids for its own."""

from llamasup.conversation.decoding import InvalidRequest, Json, take
from llamasup.conversation.dialects.base import Translation

OWN_TOKENS = "own_tokens"


def decode(body: Json) -> Translation:
    given = body.get("input")
    has_ids = isinstance(given, list) and any(
        type(one) is int or (isinstance(one, list) and int in map(type, one)) for one in given
    )
    if not take(body, OWN_TOKENS, bool) and has_ids:
        raise InvalidRequest(
            '"input" has token ids, and those of OpenAI\'s tokenizer mean nothing to this model. '
            "Send the texts: in LangChain, set check_embedding_ctx_length=False. For ids that came "
            f'from /tokenize, add "{OWN_TOKENS}": true.'
        )
    return Translation(body)
