"""What the proxy reads of a body, however large it is."""

import codecs
import json
import random

import pytest

from llamasup.proxy import content
from llamasup.proxy.content import content_of
from llamasup.proxy.exchange import COMPLETED
from running import chat, until

DECIDING = {"model": "né/1", "stream": True, "seed": -1, "id_slot": 2}


@pytest.mark.parametrize("seed", range(10))
async def test_the_fields_of_a_large_body_are_found_wherever_they_stand(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(content, "SCAN_BYTES", chance.randint(1, 30))

    def value(depth):
        if depth and chance.random() < 0.7:
            keys = chance.sample(["model", "seed", 'a"model', "}"], 2)
            return {key: value(depth - 1) for key in keys}
        return "".join(chance.choices(['"stream":true,', "\\", '"', "{", "}", "é", "😀"], k=5))

    for _ in range(50):
        pairs = [("a", [value(3)]), ('"model', value(0)), ("c", value(3)), *DECIDING.items()]
        body = dict(chance.sample(pairs, chance.randint(3, 6)))
        style = {"indent": chance.choice([None, 1]), "ensure_ascii": chance.random() < 0.5}
        data = json.dumps(body, **style).encode()
        monkeypatch.setattr(content, "PARSED_BYTES", chance.randrange(1, len(data) - 12))
        monkeypatch.setattr(content, "FIELD_BYTES", 40)
        found = await content_of(data, b"")
        assert found.is_abridged
        assert list(map(found.get, DECIDING)) == list(map(body.get, DECIDING))
        # It would get a seed in place of its last character.
        assert (await content_of(data.rstrip(b"}\n "), b"")).fields is None


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b'{"model": "a"}\r\n',
        b'{"model": "b", "model": "a"}',
        b'{"deep": %b%b, "model": "a"}' % (b"[" * 500, b"]" * 500),
    ],
    ids=["marked", "repeated", "deep"],
)
async def test_the_model_is_read_as_the_server_reads_it(data):
    assert (await content_of(data, b"")).get("model") == "a"


LARGE = {"padding": [1] * 500_000, "temperature": 20, "top_k": 0, "min_p": 0, "top_p": 1}


def test_a_stream_with_a_large_body_is_completed(launch, tiny):
    running = launch(tiny)
    request = chat(3000, stream=True, ignore_eos=True) | LARGE
    with running.http.stream("POST", "/v1/chat/completions", json=request) as response:
        lines = response.iter_lines()
        for _ in range(40):
            next(lines)
        running.kill_worker()
        assert [line for line in lines if line][-1] == "data: [DONE]"
    assert until(lambda: COMPLETED in running.stderr)


def test_equal_prompts_at_the_end_of_a_large_body_get_different_answers(served):
    request = LARGE | {"prompt": ["a", "a"], "n_predict": 30, "ignore_eos": True, "stream": True}
    tokens = [[], []]
    for line in served.http.post("/completion", json=request).iter_lines():
        if line.startswith("data: {"):
            event = json.loads(line[6:])
            tokens[event["index"]] += event["tokens"]
    assert tokens[0] != tokens[1]
