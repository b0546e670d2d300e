"""More names for one loaded model, each with its defaults."""

import re

import pytest

from running import CHAT, MESSAGES, Running, llamasup

SYSTEM = "Briefly."
CONFIG = """
[models.a]
model = "{tiny}"
chat-template-file = "{template}"
[presets.brief]
model = "a"
system = "Briefly."
max-tokens = 3
chat_template_kwargs = {{ enable_thinking = false }}
[presets.only-x]
model = "a"
grammar = 'root ::= "x"'
"""
# For each route: its input, its own limit on tokens, and a system prompt of its own.
ROUTES = {
    CHAT: (
        {"messages": MESSAGES},
        "max_completion_tokens",
        {"messages": [{"role": "developer", "content": "B"}, *MESSAGES]},
    ),
    "/v1/messages": ({"messages": MESSAGES}, "max_tokens", {"system": "B"}),
    "/v1/responses": ({"input": "Hello"}, "max_output_tokens", {"instructions": "B"}),
    "/v1/completions": ({"prompt": "Hello"}, "max_tokens", {}),
    "/completion": ({"prompt": "Hello"}, "n_predict", {}),
}


@pytest.fixture(scope="module")
def running(tiny, templates, tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("presets"), templates / "Qwen-Qwen3-0.6B.jinja"
    (folder / "llamasup.toml").write_text(CONFIG.format(tiny=tiny, template=template))
    running = Running([folder], folder / "serve", verb="serve")
    yield running.ready()
    running.close()


def tokens(running, path, body):
    timings = running.http.post(path, json=body).raise_for_status().json()["timings"]
    return timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]


@pytest.mark.parametrize("path", ROUTES)
def test_its_defaults_apply_and_the_requests_own_fields_win(running, path):
    body, limit, own_system = ROUTES[path]
    prompt, answer = tokens(running, path, body | {"model": "brief", limit: None})
    assert answer == 3
    shorter, answer = tokens(running, path, body | own_system | {"model": "brief", limit: 5})
    assert (answer, prompt - shorter) == (5, len(SYSTEM) - 1 if own_system else 0)
    assert len(running.model()["workers"]) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_an_answer_carries_the_presets_name(running, path, stream):
    answer = running.http.post(path, json=ROUTES[path][0] | {"model": "brief", "stream": stream})
    assert set(re.findall(r'"model":"(.*?)"', answer.text)) == {"brief"}


def test_a_field_that_messages_does_not_have_reaches_the_model(running):
    body = {"model": "only-x", "messages": MESSAGES, "max_tokens": 9}
    assert running.http.post("/v1/messages", json=body).json()["content"][0]["text"] == "x"


def test_the_templates_arguments_are_merged_and_counting_sees_them(running):
    def prompt(**more):
        body = {"model": "brief", "messages": MESSAGES, **more}
        return running.http.post("/apply-template", json=body).json()["prompt"]

    assert prompt().startswith(f"<|im_start|>system\n{SYSTEM}")
    assert "</think>" in prompt(chat_template_kwargs={"other": 1})
    assert "</think>" not in prompt(chat_template_kwargs={"enable_thinking": True})
    body = {"model": "brief", "messages": MESSAGES}
    counted = running.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == tokens(running, "/v1/messages", body)[0]


def test_presets_are_listed_and_the_only_model_needs_no_name(running):
    assert [one["id"] for one in running.http.get("/v1/models").json()["data"]] == [
        "a",
        "brief",
        "only-x",
    ]
    assert tokens(running, CHAT, {"messages": MESSAGES, "max_tokens": 1})[1] == 1
    assert running.http.post(f"{CHAT}?model=brief", content=b"[1]").is_error


def test_every_fault_of_a_preset_is_named(config):
    path = config("""\
        models.a.model = "tiny.gguf"
        [presets.a]
        model = "b"
        temprature = 0
        temperature = "0,7"
        ctx-size = 4096
        stream = true
        top_p = nan
    """)
    text = llamasup("check", path).stderr
    for fault in (
        ":2: [presets.a] The name 'a' is taken",
        ":3: [presets.a] model must name",
        "Did you mean temperature?",
        "temperature cannot be '0,7'",
        "Move it to the model's own table",
        "stream is for each request",
        "top_p cannot be nan",
    ):
        assert fault in text
