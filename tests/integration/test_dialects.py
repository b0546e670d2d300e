"""Each dialect's answers, judged by the official SDKs, on a model that says what it is told to."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import anthropic
import openai
import pytest

import running
from llamasup.conversation.event_stream import EventParser
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.routes.table import find_route
from node_packages import node_environment, node_prefix
from running import Running
from sdk_types import CHAT, MESSAGES, OLLAMA, RESPONSES, valid_events, valid_reply
from tiny_model import TOOL_CALL_ID, recital, write_tiny_model

JAVASCRIPT_SDKS = ("openai@6.49.0", "@anthropic-ai/sdk@1.25.0")
DIALECTS = (CHAT, RESPONSES, MESSAGES)
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Köln 🙂"]}}, "required": ["city"]}
NAMES = ("weather", "send_email")
THOUGHT = "<think>\nA cat é.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln 🙂"}}\n</tool_call>'
CALLED = ("weather", {"city": "Köln 🙂"})


class Said(NamedTuple):
    """An answer, apart from its dialect."""

    thought: str = ""
    text: str = ""
    calls: tuple = ()
    is_cut: bool = False


# What the model generates, the request's further fields, and what a client must make of it.
CASES = {
    "text": ("Hi 🙂", {}, Said(text="Hi 🙂")),
    "nothing": ("", {}, Said()),
    "thought": (f"{THOUGHT}Hi", {}, Said("A cat é.\n", "Hi")),
    "cut thought": (THOUGHT, {"max_tokens": 13}, Said("A cat", is_cut=True)),
    "call": (CALL, {}, Said(calls=(CALLED,))),
    "all": (f"{THOUGHT}Sure{CALL}\n{CALL}", {}, Said("A cat é.\n", "Sure", (CALLED, CALLED))),
    "stopped": ("Done. User: more", {"stop": [" User:"]}, Said(text="Done.")),
    "cut in a stop": (
        "Done. User: more",
        {"stop": [" User:"], "max_tokens": 10},
        Said(text="Done. User", is_cut=True),
    ),
}


@pytest.fixture(scope="module")
def served(templates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialects")
    model = write_tiny_model(folder / "model.gguf", byte_copies=40)
    words = [model, "--chat-template-file", templates / "Qwen-Qwen3-0.6B.jinja"]
    served = Running(words, folder / "run")
    yield served.ready()
    served.close()


def request(path, **more):
    functions = [{"name": name, "parameters": SCHEMA} for name in NAMES]
    if path == RESPONSES:
        body = {"input": "Hello", "tools": [{"type": "function"} | one for one in functions]}
    elif path == MESSAGES:
        tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
        body = {"messages": running.MESSAGES, "tools": tools, "max_tokens": 999}
    else:
        tools = [{"type": "function", "function": one} for one in functions]
        body = {"messages": running.MESSAGES, "tools": tools}
    return body | {"model": "asked-name"} | more


def reciting(path, case):
    text, more, _ = CASES[case]
    return request(path, **recital(text), **more, parallel_tool_calls=True)


def said_in(path, reply):
    assert reply["model"] == "asked-name"
    if path == CHAT:
        (choice,) = reply["choices"]
        message = choice["message"]
        functions = [one["function"] for one in message.get("tool_calls") or ()]
        calls = tuple((one["name"], json.loads(one["arguments"])) for one in functions)
        is_cut = choice["finish_reason"] == "length"
        return Said(message.get("reasoning_content", ""), message["content"] or "", calls, is_cut)
    if path == MESSAGES:
        blocks = reply["content"]
        texts = ("".join(one.get(name) or "" for one in blocks) for name in ("thinking", "text"))
        calls = tuple((one["name"], one["input"]) for one in blocks if one["type"] == "tool_use")
        assert bool(calls) == (reply["stop_reason"] == "tool_use")
        return Said(*texts, calls, reply["stop_reason"] == "max_tokens")
    items = reply["output"]
    texts = (
        "".join(part["text"] for one in items if one["type"] == kind for part in one["content"])
        for kind in ("reasoning", "message")
    )
    functions = [one for one in items if one["type"] == "function_call"]
    calls = tuple((one["name"], json.loads(one["arguments"])) for one in functions)
    return Said(*texts, calls, reply["status"] == "incomplete")


def post(served, path, body):
    return served.http.post(path, json=body).raise_for_status()


def events_of(served, path, body):
    return valid_events(path, post(served, path, body | {"stream": True}).text)


def accumulated_in_python(served, path, body):
    settings = {"api_key": "none", "max_retries": 0}
    if path == MESSAGES:
        messages = anthropic.Anthropic(base_url=served.url, **settings).messages
        with messages.stream(model="", messages=[], max_tokens=1, extra_body=body) as stream:
            return stream.get_final_message()
    gpt = openai.OpenAI(base_url=f"{served.url}/v1", **settings)
    if path == CHAT:
        with gpt.chat.completions.stream(model="", messages=[], extra_body=body) as stream:
            return stream.until_done().current_completion_snapshot
    with gpt.responses.stream(model="", input="", extra_body=body) as stream:
        return [*stream][-1].response


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", DIALECTS)
def test_an_answer_is_valid_and_the_same_whole_or_streamed(served, path, case):
    body, expected = reciting(path, case), CASES[case][2]
    assert said_in(path, valid_reply(path, post(served, path, body).content)) == expected
    assert events_of(served, path, body)
    accumulated = accumulated_in_python(served, path, body)
    assert said_in(path, accumulated.model_dump(warnings=False)) == expected


@pytest.mark.parametrize(("path", "whole"), [(CHAT, "Sure ok"), (MESSAGES, " ok")])
def test_a_prefill_is_continued(served, path, whole):
    def ask(prefill, rest):
        messages = [*running.MESSAGES, {"role": "assistant", "content": prefill}]
        body = request(path, messages=messages, **recital(rest))
        replies = post(served, path, body).json(), accumulated_in_python(served, path, body)
        return said_in(path, replies[0]), said_in(path, replies[1].model_dump(warnings=False))

    assert [one.text for one in ask("Sure", " ok")] == [whole, " ok"]
    assert [one.calls for one in ask(CALL[:45], CALL[45:])] == [(CALLED,)] * 2


def test_the_javascript_sdks_accumulate_the_same(served):
    asked = [(path, case) for path in DIALECTS for case in CASES]
    script = Path(__file__).with_name("accumulate.cjs")
    replies = subprocess.check_output(
        ["node", script, served.url],
        input=json.dumps([(path, reciting(path, case)) for path, case in asked]).encode(),
        env=node_environment(node_prefix("sdks", *JAVASCRIPT_SDKS)),
    )
    for (path, case), reply in zip(asked, json.loads(replies), strict=True):
        found, expected = said_in(path, reply), CASES[case][2]
        # Its chat helper does not know the engine's field for thoughts.
        assert found[path == CHAT :] == expected[path == CHAT :], (path, case)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_that_fails_anywhere_is_valid_and_ends_with_the_error(served, path):
    body = reciting(CHAT, "all") | {"stream": True, "return_progress": True}
    recorded = EventParser().feed(post(served, CHAT, body).content)
    route = find_route(path)
    error = HTTPError(502, "It died.").body(route.error)
    for cut in range(len(recorded)):
        translation = route.decode(request(path, stream=True))
        encoder = translation.encoder(translation.body)
        data = b"".join([*map(encoder.add, recorded[:cut]), encoder.fail(error)])
        assert valid_events(path, data.decode())[-1].get("response", error)["error"] == (
            {"code": "server_error", "message": "It died."} if path == RESPONSES else error["error"]
        )


def test_messages_closes_each_block_before_the_next_and_counts_its_input_early(served):
    first, *events, last, _ = events_of(served, MESSAGES, reciting(MESSAGES, "all"))
    edges = [(one["type"], one["index"]) for one in events if "delta" not in one["type"]]
    assert edges == [(f"content_block_{edge}", at) for at in range(4) for edge in ("start", "stop")]
    assert first["message"]["usage"] == last["usage"] | {"output_tokens": 0}
    count = post(served, f"{MESSAGES}/count_tokens", reciting(MESSAGES, "all")).json()
    usage = last["usage"]
    assert count == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}


def test_responses_numbers_its_events_and_opens_each_item_once(served):
    events = events_of(served, RESPONSES, reciting(RESPONSES, "all"))
    assert [one["sequence_number"] for one in events] == list(range(len(events)))
    kinds = [one["type"].removeprefix("response.") for one in events if "delta" not in one]
    expected = ["created", "in_progress"]
    for text in ("reasoning_text", "output_text"):
        expected += ["output_item.added", "content_part.added", f"{text}.done"]
        expected += ["content_part.done", "output_item.done"]
    expected += ["output_item.added", "function_call_arguments.done", "output_item.done"] * 2
    assert kinds == [*expected, "completed"]
    response = events[-1]["response"]
    assert [one["item"] for one in events if "item.done" in one["type"]] == response["output"]
    count = post(served, f"{RESPONSES}/input_tokens", reciting(RESPONSES, "all")).json()
    assert count["input_tokens"] == response["usage"]["input_tokens"]


def test_an_answer_says_why_it_stopped(served):
    body = {"input": "a", "max_output_tokens": 4}
    last = events_of(served, RESPONSES, body)[-1]
    assert last["type"] == "response.incomplete"
    for response in (last["response"], post(served, RESPONSES, body).json()):
        assert response["status"] == response["output"][0]["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    body = request(MESSAGES, **recital("abcd"), stop_sequences=["x", "bc"])
    for end in (
        post(served, MESSAGES, body).json(),
        events_of(served, MESSAGES, body)[-2]["delta"],
    ):
        assert (end["stop_reason"], end["stop_sequence"]) == ("stop_sequence", "bc")


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_every_answer_ends_with_its_timings(served, path):
    body = request(path, max_tokens=3)
    assert post(served, path, body).json()["timings"]["predicted_n"] == 3
    assert '"predicted_n":3' in post(served, path, body | {"stream": True}).text


@pytest.mark.parametrize(
    ("path", "demand", "named", "none"),
    [
        (RESPONSES, "required", {"type": "function"}, "none"),
        (MESSAGES, {"type": "any"}, {"type": "tool"}, {"type": "none"}),
    ],
)
def test_tool_choice_is_obeyed(served, path, demand, named, none):
    def ask(choice):
        favoured = [[TOOL_CALL_ID, 1000], [2, 2000], [ord("w") + 3, 500]]
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        body = request(path, tool_choice=choice, logit_bias=favoured, max_tokens=900, seed=1, **off)
        return served.http.post(path, json=body)

    def called(choice):
        return [name for name, _ in said_in(path, ask(choice).json()).calls]

    assert set(called(demand)) == {"weather"}
    assert called(named | {"name": "send_email"}) == ["send_email"]
    assert called(none) == []
    assert ask(named | {"name": "other"}).status_code == 400


def test_messages_drops_nothing_that_was_asked_for(served):
    def count(**more):
        return post(served, f"{MESSAGES}/count_tokens", body | more).json()["input_tokens"]

    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": {"type": "object"} | schema}}
    body = {"messages": running.MESSAGES, "max_tokens": 200, "thinking": {"type": "disabled"}}
    (block,) = post(served, MESSAGES, body | {"output_config": config}).json()["content"]
    assert json.loads(block["text"]) == {"a": 1}
    # This template closes an empty thought when thinking is off.
    assert count(thinking={"type": "enabled"}) < count()
    assert count(tools=[{"type": "web_search_20250305", "name": "web_search"}]) == count()
    document = {"type": "document", "source": {"type": "text", "data": "Hello"}}
    assert count(messages=[{"role": "user", "content": [document]}]) == count()


def test_responses_gives_probabilities(served):
    body = request(RESPONSES, **recital(f"{THOUGHT}Hi"), top_logprobs=2)
    reply = valid_reply(RESPONSES, post(served, RESPONSES, body).content)
    tokens = reply["output"][1]["content"][0]["logprobs"]
    assert [(one["token"], len(one["top_logprobs"])) for one in tokens[-2:]] == [("H", 2), ("i", 2)]
    deltas = [one for one in events_of(served, RESPONSES, body) if "text.delta" in one["type"]]
    streamed = [token["token"] for one in deltas for token in one.get("logprobs", ())]
    assert streamed == [one["token"] for one in tokens]


def test_ollama_takes_what_its_clients_send(served):
    tools = [{"function": {"name": "f", "parameters": {"type": "object", "properties": None}}}]
    options = {"repeat_last_n": -1, "num_predict": 3}
    body = {"model": "model", "messages": running.MESSAGES, "tools": tools, "options": options}
    reply = valid_reply(OLLAMA, post(served, OLLAMA, body | {"stream": False}).content)
    assert reply["eval_count"] == events_of(served, OLLAMA, body)[-1]["eval_count"] == 3


@pytest.mark.parametrize("path", [*DIALECTS, OLLAMA, "/completion", "/v1/embeddings", "/tokenize"])
def test_a_body_that_cannot_be_decoded_never_reaches_the_worker(served, path):
    body = json.dumps(request(path, prompt="a", max_tokens=1)).encode()
    deep = b'%b, "deep": %b%b}' % (body[:-1], b"[" * 2000, b"]" * 2000)
    for data in (body + b"\0", deep):
        refusal = served.http.post(path, content=data)
        assert (refusal.status_code, "The request's" in refusal.text) == (400, True)
