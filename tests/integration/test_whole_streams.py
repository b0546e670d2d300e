"""On the bare binary, a stream holds all that the plain answer does, even across a resume."""

import json
import random
import re

import httpx
import pytest

from running import CHAT, MESSAGES, bare_server
from tiny_model import recital, write_tiny_model

CASES = 40
PIECES = [" red", " green", " cat", " User", ":", "a", "b", "\n", "<", "é", "🙂", "日本"]
STOPS = [" User:", "ab", "aab", "een c", "t:", "\n\n", "🙂a", "é", "<x", " red red"]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("get", "get_weather")
]
JSON_CALL = '{"name": "get_weather", "arguments": {"city": "Köln 🙂", "days": 2}}'
# What a model of each template would say.
ANSWERS = {
    "Qwen-Qwen3-0.6B": (
        f"<think>\nA cat é.\n</think>\n\nSure 🙂\n<tool_call>\n{JSON_CALL}\n</tool_call>"
        f"\n<tool_call>\n{JSON_CALL}\n</tool_call>"
    ),
    "Qwen3-Coder": (
        "Sure 🙂\n<tool_call>\n<function=get_weather>\n<parameter=city>\nKöln 🙂\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>A cat é.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.get_weather <|constrain|>json<|message|>{"city": "Köln 🙂", "days": 2}'
    ),
}


def client(server, *words):
    with (
        bare_server(server, "-np", 2, "-c", 16384, "-m", *words) as (url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def http(server, tiny):
    yield from client(server, tiny)


@pytest.fixture(params=ANSWERS)
def templated(request, server, templates, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", byte_copies=40)
    template = templates / f"{request.param}.jinja"
    for http in client(server, model, "--chat-template-file", template):
        yield http, ANSWERS[request.param]


def stream(http, path, body, resumed=None):
    """Return each event with the ids that were announced before it."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    headers = {} if resumed is None else {"x-resume-tokens": str(len(resumed))}
    reply = http.post(path, json=body | {"resume_tokens": resumed or []}, headers=headers)
    found = re.findall(r"(?:: tokens (.*)\n)?data: (\{.*)\n\n", reply.raise_for_status().text)
    return [([int(one) for one in ids.split()], json.loads(data)) for ids, data in found]


def fold(replies):
    """Gather plain replies or events alike, into one value for each choice and field."""
    whole = {}

    def add(key, value):
        if value:
            whole[key] = whole[key] + value if key in whole else value

    for reply in replies:
        assert "error" not in reply
        add("completion_tokens", reply.get("usage", {}).get("completion_tokens"))
        for choice in reply.get("choices", [reply]):
            index = choice["index"]
            message = choice.get("message") or choice.get("delta") or {}
            for field in ("role", "content", "reasoning_content"):
                add((index, field), message.get(field))
            for field in ("text", "content", "tokens", "finish_reason", "stop_type"):
                add((index, field), choice.get(field))
            add((index, "stopping_word"), choice.get("stopping_word"))
            for number, call in enumerate(message.get("tool_calls", [])):
                for field, text in call.get("function", {}).items():
                    add((index, call.get("index", number), field), text)
            entries = choice.get("completion_probabilities")
            entries = entries or (choice.get("logprobs") or {}).get("content", [])
            add((index, "probabilities"), [(one["id"], one["bytes"]) for one in entries])
    return whole


def check_against_plain(http, path, body):
    plain = http.post(path, json=body).raise_for_status().json()
    events = [event for _, event in stream(http, path, body)]
    assert fold(events) == fold(plain if isinstance(plain, list) else [plain]), body
    if path == CHAT:
        assert events[0]["choices"][0]["delta"]["role"] == "assistant"
        finishes = [at for at, event in enumerate(events) if "usage" in event]
        assert len(finishes) == body.get("n", 1)
        assert all(events[at - 1]["choices"][0]["finish_reason"] for at in finishes)
        verbose = [event["__verbose"] for event in events if "__verbose" in event]
        (first,) = (one for one in verbose if one["index"] == 0)
        for field in ("content", "tokens"):
            assert first[field] == plain["__verbose"][field], body


def check_resume(http, path, body, chance):
    uncut = stream(http, path, body, [])
    before = uncut[: chance.randrange(len(uncut))]
    after = stream(http, path, body, [token for ids, _ in before for token in ids])
    whole, sent, resumed = (fold(event for _, event in some) for some in (uncut, before, after))
    key = (0, "probabilities")
    assert sent.pop(key, []) + resumed.pop(key, []) == whole.pop(key, []), body
    assert resumed == whole, body


def request_for(text, chance):
    return {
        "messages": MESSAGES,
        "prompt": "a",
        "temperature": 0,
        "max_tokens": chance.randint(1, len(text.encode()) + 2),
        "stop": chance.sample(STOPS, chance.randint(0, 4)),
        "n_probs": chance.choice([0, 2]),
        "return_progress": chance.random() < 0.3,
        "return_tokens": True,
        "verbose": True,
    }


def random_request(chance):
    text = "".join(chance.choices(PIECES, k=chance.randint(1, 10)))
    grammar = f"root ::= {json.dumps(text, ensure_ascii=False)}"
    # A word is then one token wherever it can be, however a batch rounds.
    return request_for(text, chance) | {"grammar": grammar, "logit_bias": [[ord(" ") + 3, -1000]]}


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_a_stream_folds_to_the_plain_answer(http, path):
    chance = random.Random(path)
    for _ in range(3 * CASES):
        body = random_request(chance) | {"n": chance.choice([1, 1, 2])}
        check_against_plain(http, path, body)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_a_resumed_stream_loses_and_repeats_nothing(http, path):
    chance = random.Random(path)
    for _ in range(3 * CASES):
        check_resume(http, path, random_request(chance), chance)


def test_thoughts_and_calls_that_are_cut_anywhere(templated):
    http, answer = templated
    chance = random.Random(answer)
    tools = {"tools": TOOLS, "parallel_tool_calls": True}
    for _ in range(CASES):
        body = request_for(answer, chance) | recital(answer) | tools
        check_against_plain(http, CHAT, body)
        check_resume(http, CHAT, body, chance)
