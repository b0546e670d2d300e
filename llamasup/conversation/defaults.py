"""Filling a preset's defaults into a request. Whatever the request says itself wins."""

import copy
from collections.abc import Mapping
from typing import Any

from llamasup.conversation.decoding import Json
from llamasup.conversation.parameters import SYNONYMS
from llamasup.conversation.request import SYSTEM_ROLES, ChatRequest

_KWARGS = "chat_template_kwargs"


def add_defaults(body: Json, defaults: Mapping[str, Any], *, wants_thinking: bool) -> None:
    kwargs = dict(defaults.get(_KWARGS, {}))
    if wants_thinking:
        kwargs.pop("enable_thinking", None)
    if kwargs and isinstance(own := body.get(_KWARGS, {}), dict):
        body[_KWARGS] = kwargs | own
    given = {name for group in SYNONYMS if not body.keys().isdisjoint(group) for name in group}
    given |= {*body, _KWARGS}
    # Later steps change a request in place.
    body.update({name: copy.deepcopy(one) for name, one in defaults.items() if name not in given})


def add_system_prompt(request: ChatRequest, text: str) -> None:
    if not any(message["role"] in SYSTEM_ROLES for message in request["messages"]):
        request["messages"].insert(0, {"role": "system", "content": text})
