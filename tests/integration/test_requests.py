"""What a request asks for is done or refused, and a stream that waits is kept alive."""

import gzip
import json

import anthropic
import httpx
import openai
import pytest

import llamasup
from running import CHAT, ENDLESS, MESSAGES, Running, chat

TOOL = {"type": "function", "name": "say", "parameters": {"type": "object"}}
WITH_TOOLS = {
    CHAT: ({"messages": MESSAGES, "tools": [{"type": "function", "function": TOOL}]}, "required"),
    "/v1/responses": ({"input": "a", "tools": [TOOL]}, {"type": "function", "name": "say"}),
    "/v1/messages": (
        {"messages": MESSAGES, "tools": [{"name": "say", "input_schema": {"type": "object"}}]},
        {"type": "any"},
    ),
}
IGNORED = "x-llamasup-ignored"


def test_tools_that_the_model_would_never_see_are_refused(served):
    for path, (body, demand) in WITH_TOOLS.items():
        for more in ({}, {"stream": True}, {"tool_choice": demand}):
            refusal = served.http.post(path, json=body | more | {"max_tokens": 1})
            assert (refusal.status_code, "no place for tools" in refusal.text) == (400, True)
    for harmless in (chat(1, tools=[]), WITH_TOOLS[CHAT][0] | chat(1, tool_choice="none")):
        assert IGNORED not in served.http.post(CHAT, json=harmless).raise_for_status().headers


def test_only_built_in_tools_are_reported_where_the_template_has_tools(launch, tiny, templates):
    running = launch(tiny, "--chat-template-file", templates / "Qwen-Qwen2.5-7B-Instruct.jinja")
    body = {"input": "a", "tools": [TOOL], "max_output_tokens": 1}
    assert IGNORED not in running.http.post("/v1/responses", json=body).headers
    body["tools"].append({"type": "web_search"})
    assert running.http.post("/v1/responses", json=body).headers[IGNORED] == "built-in tools"


@pytest.mark.parametrize(
    ("path", "field", "asked", "harmless"),
    [
        (CHAT, "functions", [TOOL], []),
        (CHAT, "function_call", "auto", "none"),
        (CHAT, "modalities", ["text", "audio"], ["text"]),
        (CHAT, "web_search_options", {}, None),
        ("/v1/completions", "suffix", "b", ""),
        ("/v1/completions", "echo", True, False),
        ("/v1/completions", "best_of", 2, 1),
        ("/v1/responses", "background", True, False),
        ("/v1/responses", "conversation", "conv_1", None),
        ("/v1/responses", "prompt", {"id": "pmpt_1"}, None),
        ("/v1/messages", "mcp_servers", [{"name": "a"}], []),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(served, path, field, asked, harmless):
    body = chat(1, input="a", prompt="a")
    refusal = served.http.post(path, json=body | {field: asked})
    assert (refusal.status_code, field in refusal.json()["error"]["message"]) == (400, True)
    assert served.http.post(path, json=body | {field: harmless}).status_code == 200


def test_a_hint_that_has_no_effect_is_reported(served):
    assert served.http.post(CHAT, json=chat(1, verbosity="low")).headers[IGNORED] == "verbosity"
    body = chat(1, input="a", text={"verbosity": "low"}, truncation="auto")
    answer = served.http.post("/v1/responses", json=body)
    assert answer.headers[IGNORED] == "text.verbosity, truncation"


def test_run_refuses_a_route_that_an_encoder_cannot_answer(launch, embedder, reranker):
    for model, path in ((embedder, CHAT), (reranker, "/v1/embeddings")):
        answer = launch(model).http.post(path, json=chat(1, input="a"))
        assert (answer.status_code, "this route needs" in answer.text) == (400, True)


def test_messages_obeys_a_seed(served):
    def answer(seed):
        body = chat(30, temperature=50, top_k=0, seed=seed, extra_params={"min_p": 0})
        return served.http.post("/v1/messages", json=body).json()["content"]

    assert answer(1) == answer(1) != answer(2)


def test_a_gzip_body_is_read_within_the_limit(served):
    def status(body, encoding="gzip"):
        answer = served.http.post(CHAT, content=body, headers={"content-encoding": encoding})
        return answer.status_code

    body = gzip.compress(json.dumps(chat(1)).encode())
    assert (status(body), status(body[:-5]), status(body, "br")) == (200, 400, 415)
    assert status(gzip.compress(b" " * (1 << 20)) * 1000) == 413


async def test_run_recognises_an_embedding_model(launch, embedder):
    running = launch(embedder)
    assert ("/v1/embeddings" in running.stdout, running.model()["kind"]) == (True, "embedding")
    async with llamasup.Client(running.url) as client:
        with pytest.raises(llamasup.ContextExceededError, match="input 1 ") as caught:
            await client.embed(["a", "dog " * 200_000])
        assert caught.value.context_size == 512
        (vector,) = (await client.embed("dog " * 200_000, dimensions=8, truncate=True)).vectors
        with pytest.raises(llamasup.ContextExceededError, match="too long to be truncated"):
            await client.embed("dog " * 2_000_000, truncate=True)
    assert len(vector) == 8


@pytest.fixture(scope="module")
def one_slot(tiny, tmp_path_factory):
    words = [tiny, "-np", "1", "--sse-ping-interval", "1"]
    running = Running(words, tmp_path_factory.mktemp("one-slot") / "run")
    yield running.ready()
    running.close()


@pytest.fixture
def free_the_slot(one_slot):
    """The only slot is taken until this is called."""
    with one_slot.http.stream("POST", CHAT, json=chat(ENDLESS, stream=True)) as response:
        yield response.close


@pytest.mark.parametrize(("path", "ping"), [(CHAT, ":"), ("/v1/messages", "event: ping")])
def test_a_stream_that_waits_for_a_slot_gets_pings(one_slot, free_the_slot, path, ping):
    with one_slot.http.stream("POST", path, json=chat(2, stream=True)) as response:
        lines = response.iter_lines()
        assert (next(lines), response.headers["x-accel-buffering"]) == (ping, "no")
        free_the_slot()
        assert [line for line in lines if line][-1] in (
            "data: [DONE]",
            'data: {"type":"message_stop"}',
        )


def test_pings_can_be_turned_off(one_slot, free_the_slot):
    with pytest.raises(httpx.ReadTimeout):
        one_slot.http.post(CHAT, json=chat(2, stream=True, sse_ping_interval=-1), timeout=1.5)


TOO_LONG = [{"role": "user", "content": "a" * 40000}]


def test_an_early_error_keeps_its_status(one_slot):
    body = chat(1, stream=True, sse_ping_interval=30) | {"messages": TOO_LONG}
    assert one_slot.http.post(CHAT, json=body).status_code == 400


async def test_a_late_error_keeps_its_type_in_every_client(one_slot, free_the_slot):
    gpt = openai.OpenAI(base_url=f"{one_slot.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=one_slot.url, api_key="none", max_retries=0)
    streams = [
        gpt.chat.completions.create(model="a", messages=TOO_LONG, stream=True),
        claude.messages.create(model="a", messages=TOO_LONG, max_tokens=1, stream=True),
    ]
    async with llamasup.Client(one_slot.url) as client, client.stream_chat(TOO_LONG) as ours:
        free_the_slot()
        with pytest.raises(llamasup.ContextExceededError) as caught:
            await ours.reply()
    assert (caught.value.status, caught.value.context_size) == (400, 32768)
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError)) as caught:
            list(stream)
        assert "exceed_context_size_error" in str(caught.value.body)
