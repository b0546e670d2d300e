"""An answer or a call fits its schema, or is an error."""

import json
import re
from os.path import commonprefix
from typing import Literal

import jsonschema_rs
import openai
import pydantic
import pytest

from running import CHAT, MESSAGES, Running
from sdk_types import MESSAGES as MESSAGES_PATH
from sdk_types import OLLAMA, RESPONSES
from tiny_model import recital, write_tiny_model

# Every token is about as likely as any other, so only the grammar shapes the answer.
WILD = {"temperature": 1000, "top_k": 0, "min_p": 0, "top_p": 1, "max_tokens": 600}
MOSTLY_ASCII = {"logit_bias": [[3 + byte, 100_000] for byte in range(32, 127)]}
ENFORCED = [
    *(
        {"type": "string", "pattern": pattern}
        for pattern in (
            *(r"^\d{3}$", r"^\w+?\s\S{2}$", r'^[^a-z]"\\.\.$', r"^a$|^(?:b|c{2,3})-[\d_-]?$"),
            *(r"^(?<year>\d\d)/é\u00e9$", r"^.{2,5}$"),
        )
    ),
    *({"type": "string", "format": one} for one in ("ipv4", "uuid", "date-time")),
    {"type": "number", "minimum": 100, "exclusiveMaximum": 100.5},
    {"type": ["number", "null"], "exclusiveMinimum": -0.25, "maximum": 70},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "maxItems": 2},
]
UNIQUE = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("schemas") / "model.gguf", byte_copies=40)


@pytest.fixture(scope="module")
def served(model, templates):
    words = [model, "--chat-template-file", templates / "Qwen-Qwen3-0.6B.jinja"]
    served = Running(words, model.with_name("run"))
    yield served.ready()
    served.close()


def formatted(schema, **more):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    return {"messages": MESSAGES, "response_format": wanted, **off, **more}


def tool(properties, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("schema", ENFORCED, ids=lambda one: json.dumps(one)[9:50])
def test_the_grammar_enforces(served, schema):
    for seed in range(4):
        body = {"prompt": "a", "json_schema": schema, "seed": seed} | WILD | MOSTLY_ASCII
        reply = served.http.post("/completion", json=body).raise_for_status().json()
        assert jsonschema_rs.is_valid(schema, json.loads(reply["content"]), validate_formats=True)


@pytest.mark.parametrize(
    "template",
    ["Qwen3-Coder", "Qwen3.5-4B", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2", "MiniMax-M3"],
)
def test_a_call_keeps_to_its_schema_on_every_template(launch, model, templates, template):
    properties = {
        "action": {"enum": ["read", "list"]},
        "mode": {"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": r"^\d{3}$"},
    }
    offered = tool(properties, strict=True)
    offered["function"]["parameters"]["$defs"] = {"mode": {"type": "string", "enum": ["fast"]}}
    http = launch(model, "--chat-template-file", templates / f"{template}.jinja").http
    body = {"messages": MESSAGES, "tools": [offered], "tool_choice": "required"}
    body |= {"parallel_tool_calls": False, "chat_template_kwargs": {"enable_thinking": False}}

    def prompt(*more):
        asked = body | {"messages": [*MESSAGES, *more]}
        return http.post("/apply-template", json=asked).json()["prompt"]

    # The model is made to say a call that breaks the schema, in the template's own words.
    wrong = json.dumps({"action": "wipe", "mode": "slow", "code": "bad"})
    made = {"id": "a", "type": "function", "function": {"name": "f", "arguments": wrong}}
    later = prompt(
        {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "RESULT"}
    )
    said = later[len(commonprefix([prompt(), later])) :].partition("bad")[0] + "bad"  # noqa: RUF071

    def arguments(text):
        asked = body | recital(text) | {"max_tokens": 900, "verbose": True}
        asked["logit_bias"] += [[3 + byte, -100] for byte in b" \t\n"]
        reply = http.post(CHAT, json=asked).json()
        assert "error" not in reply and "gbnf" not in reply["__verbose"]["prompt"]
        return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])

    assert jsonschema_rs.is_valid(offered["function"]["parameters"], arguments(said))
    with_null = said.replace("wipe", "read").replace("slow", "null").replace("bad", "123")
    assert arguments(with_null) == {"action": "read", "mode": None, "code": "123"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, formatted(UNIQUE)),
        ("/completion", {"prompt": "a", "json_schema": UNIQUE}),
        ("/v1/completions", {"prompt": "a", "json_schema": UNIQUE}),
        (
            RESPONSES,
            {
                "input": "a",
                "text": {"format": {"type": "json_schema", "name": "a", "schema": UNIQUE}},
            },
        ),
        (
            MESSAGES_PATH,
            {
                "messages": MESSAGES,
                "output_config": {"format": {"type": "json_schema", "schema": UNIQUE}},
            },
        ),
        (OLLAMA, {"messages": MESSAGES, "format": UNIQUE, "think": False}),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error(served, path, body):
    body = body | {"chat_template_kwargs": {"enable_thinking": False}}
    plain = served.http.post(path, json=body | {"stream": False})
    assert (plain.status_code, "non-unique" in plain.text) == (422, True)
    text = served.http.post(path, json=body | {"stream": True}).text
    assert "non-unique" in text.strip().rpartition("\n")[2]
    assert not re.search(
        r'"stop"[,}]|"stop":true|message_stop|response.completed|"done":true', text
    )
    assert "non-unique" not in served.stderr


def test_only_a_strict_tools_call_is_checked(served):
    def ask(**more):
        body = {"messages": MESSAGES, "tools": [tool({"a": UNIQUE}, **more)]}
        return served.http.post(CHAT, json=body | recital(call("f", {"a": [1, 1]})))

    assert ask().status_code == ask(strict=False).status_code == 200
    assert "call of f breaks its schema at /a" in ask(strict=True).json()["error"]["message"]


def test_a_cut_answer_says_so_and_a_sloppy_schema_is_served(served):
    reply = served.http.post(CHAT, json=formatted(UNIQUE, max_tokens=1)).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    sloppy = {
        "properties": {"a": {"const": 1, "required": True}},
        "required": ["a"],
        "$schema": "x",
    }
    reply = served.http.post(CHAT, json=formatted(sloppy)).raise_for_status().json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}


def test_the_check_fetches_nothing_and_ends(served):
    elsewhere = {"const": 1, "not": {"$ref": f"{served.url}/v1/models"}}
    refusal = served.http.post(CHAT, json=formatted(elsewhere))
    assert (refusal.status_code, "$ref" in refusal.text) == (422, True)
    assert "/v1/models" not in served.http.get("/llamasup/requests").text
    # Each level of the value is tried twice, and fails at the bottom.
    level = {"items": {"$ref": "#/then"}}
    twice = {
        "if": True,
        "then": {"anyOf": [level, level], "unevaluatedItems": False, "type": "array"},
    }
    deep = json.loads("[" * 60 + "1" + "]" * 60)
    answer = served.http.post(CHAT, json=formatted(twice | {"const": deep}))
    assert (answer.status_code, "could not be checked" in answer.text) == (422, True)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        *(({"type": "number", "minimum": 0}, one) for one in ("3e-4", "6.022e+23", "1E5")),
        *(
            ({"type": "number", "minimum": 1e-8, "maximum": 0.005}, one)
            for one in ("1e-08", "5e-3")
        ),
        ({"type": "number", "multipleOf": 0.05}, "-1.15"),
        ({"type": "string", "format": "email"}, '"o\'brien%a@example.com"'),
        ({"type": "string", "format": "duration"}, '"PT1H0.5S"'),
    ],
)
def test_a_value_that_fits_is_left_as_the_model_wants_it(served, schema, text):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"prompt": "a", "response_format": wanted} | recital(text)
    assert served.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prefill", "rest"), [([{"type": "text", "text": '{"a":'}], "1}"), ("```json\n", '{"a":1}```')]
)
def test_a_prefill_counts_towards_the_format(served, prefill, rest, stream):
    body = formatted({"type": "object"}, stream=stream, max_tokens=99) | recital(rest)
    body["messages"] = [*MESSAGES, {"role": "assistant", "content": prefill}]
    assert '"finish_reason":"stop"' in served.http.post(CHAT, json=body).text


class Verdict(pydantic.BaseModel):
    word: Literal["yes"]


def test_with_tools_and_a_format_it_calls_or_answers_in_the_format(served):
    gpt = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)

    def essence(choice):
        calls = [one.function.name for one in choice.message.tool_calls or ()]
        return choice.finish_reason, choice.message.parsed, calls

    def ask(steering, **more):
        steering = steering | {"chat_template_kwargs": {"enable_thinking": False}}
        asked = {"model": "a", "messages": MESSAGES, "tools": [tool({}, strict=True)], **more}
        asked |= {"response_format": Verdict, "extra_body": steering}
        plain = essence(gpt.chat.completions.parse(**asked).choices[0])
        with gpt.chat.completions.stream(**asked) as stream:
            assert essence(stream.get_final_completion().choices[0]) == plain
        return plain

    assert ask(recital(f"Sure{call('f', {})}")) == ("tool_calls", None, ["f"])
    assert ask(recital(call("f", {})), tool_choice="required") == ("tool_calls", None, ["f"])
    for prose in (recital("Yes."), {}):  # Left to itself, this model never stops.
        assert ask(prose) == ("stop", Verdict(word="yes"), [])
