"""Whatever JSON a request holds, it is prepared or refused with a reason, in bounded memory."""

import copy
import json
import random
import tracemalloc

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from llamasup.conversation.decoding import InvalidRequest
from llamasup.conversation.media import has_a_url_to_fetch
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.request import Request
from llamasup.proxy.routing import ModelInfo
from llamasup.proxy.worker_request import prepare
from sdk_types import CHAT, MESSAGES, OLLAMA, RESPONSES, examples

ODD = [
    None,
    0,
    -1,
    10**400,
    1e300,
    1e-300,
    0.5,
    True,
    "",
    "a",
    "#",
    "^(",
    [],
    {},
    [[]],
    [{}],
    [None],
    {"type": []},
]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": ["number", "null"], "minimum": 1, "exclusiveMaximum": 9, "multipleOf": 2},
        "b": {"type": "string", "pattern": r"^[a-c]\d+$", "format": "email"},
        "c": {"anyOf": [{"$ref": "#/$defs/c/0"}, {"enum": ["a", 1]}, {"const": "b"}]},
    },
    "$defs": {"c": [{"type": "null"}]},
}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
CALL = {"function": {"name": "f", "arguments": {}}}
RICH = {
    "messages": [
        {"role": "user", "content": "a", "images": ["a"]},
        {"role": "assistant", "tool_calls": [CALL]},
    ],
    "tools": [FUNCTION],
    "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [FUNCTION]}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "format": SCHEMA,
    "json_schema": SCHEMA,
    "prompt": ["a"],
    "input": ["a"],
    "n": 1,
    "options": {"repeat_last_n": -1},
    "grammar_triggers": [{"type": 1}],
    "n_probs": 1,
}
TYPES = {
    CHAT: CompletionCreateParamsBase,
    RESPONSES: ResponseCreateParamsBase,
    MESSAGES: MessageCreateParamsBase,
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    "path", [*TYPES, OLLAMA, "/api/generate", "/api/embed", "/completion", "/v1/embeddings"]
)
def test_a_damaged_request_is_served_or_refused(path):
    chance = random.Random(path)
    seeds = [*examples(TYPES[path], {})] if path in TYPES else [RICH]
    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    refused = 0
    tracemalloc.start()
    for _ in range(1000):
        seed = RICH if path == CHAT and chance.random() < 0.7 else chance.choice(seeds)
        request = Request(scope, None, "")
        request.fields = json.loads(json.dumps({"input": "a"} | seed))
        request.is_decoded = True
        for holder, key in chance.choices([*places(request.fields)], k=chance.randint(1, 2)):
            holder[key] = copy.deepcopy(chance.choice(ODD))
        try:
            asked = prepare(
                request, ModelInfo("a", (), True, None, is_patched=chance.random() < 0.8)
            )
            assert json.loads(asked.body({})) and has_a_url_to_fetch(asked.fields) is False
        except (InvalidRequest, HTTPError):
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < refused < 1000
    assert peak < 50 << 20
