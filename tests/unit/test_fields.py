"""What the proxy reads of a body, however large it is."""

import codecs
import json

import httpx
import pytest
from llamasup.proxy.fields import NO_FIELDS, read_fields


async def test_only_the_top_level_fields_of_a_large_body_count():
    decoys = [{"model": "other", "text": '"stream":false,'}] * 50_000
    body = json.dumps({"a": decoys, "model": "né/1", "stream": True, "seed": -1}).encode()
    fields = await read_fields(body, b"")
    assert (fields.model, fields.stream, fields.seed, fields.id_slot) == ("né/1", True, -1, None)
    # It would get a seed in place of its last character.
    assert await read_fields(body[:-1], b"") is NO_FIELDS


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
    assert (await read_fields(data, b"")).model == "a"


@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": "\xff"}', b'{"a":' + b"[" * 100_000])
async def test_a_body_that_is_no_json_object_has_no_fields(data):
    assert await read_fields(data, b"") is NO_FIELDS


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 1), ([1, 2, 3], 1), (["a", "b", "c"], 3), ([[1], [2]], 2)]
)
async def test_prompts_are_counted(prompt, count):
    assert (await read_fields(json.dumps({"prompt": prompt}).encode(), b"")).prompts == count


async def test_a_forms_model_is_found_behind_a_file_that_names_another():
    file = b'Content-Disposition: form-data; name="model"\r\n\r\nother' * 50_000
    parts = [("file", ("a.wav", file)), ("model", (None, "a"))]
    request = httpx.Request("POST", "http://localhost", files=parts)
    kind = request.headers["content-type"].encode()
    assert (await read_fields(request.read(), kind)).model == "a"
    assert (await read_fields(b"no form", kind)).model is None
