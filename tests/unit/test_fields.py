"""What the proxy reads of a body, however large it is."""

import codecs
import json
import tracemalloc

import httpx
import pytest

from llamasup.conversation.decoding import MAX_VALUES, InvalidRequest, decoded_size, parse_body
from llamasup.proxy.http.forms import model_of_form
from llamasup.proxy.routes.table import find_route
from llamasup.proxy.worker_request import WorkerRequest


def test_a_large_body_is_read_whole_or_not_at_all():
    decoys = [{"model": "other", "text": '"stream":false,'}] * 50_000
    fields = {"a": decoys, "model": "né/1", "stream": True, "seed": -1}
    body = json.dumps(fields).encode()
    assert parse_body(body) == fields
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        parse_body(body[:-1])


def test_values_are_bounded_but_commas_in_a_text_are_not():
    assert len(parse_body(b'{"a": "\\"%b"}' % (b"," * 2 * MAX_VALUES))["a"]) > MAX_VALUES
    with pytest.raises(InvalidRequest, match="over 2,000,000 JSON values"):
        parse_body(b'{"a": [%b0]}' % (b"0," * MAX_VALUES))


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b'{"model": "a"}\r\n',
        b'{"model": "b", "model": "a"}',
        b'{"deep": %b%b, "model": "a"}' % (b"[" * 500, b"]" * 500),
    ],
    ids=["marked", "repeated", "deep"],
)
def test_the_model_is_read_as_the_server_reads_it(data):
    assert parse_body(data)["model"] == "a"


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b'{"model": "\xff"}', b'{"model": "a"}\0', b'{"a":' + b"[" * 100_000],
    ids=["empty", "list", "latin", "nul", "deep"],
)
def test_a_body_that_is_no_json_object_is_refused(data):
    with pytest.raises(InvalidRequest, match="JSON"):
        parse_body(data)


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("a\ud83d", "a\ufffd"),
        ("\ude42🙂\ud83d🙂", "\ufffd🙂\ufffd🙂"),
        ("\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
        ("\\ud83d\ude42", "\\ud83d\ufffd"),
    ],
    ids=range(4),
)
def test_half_a_character_is_replaced(sent, read):
    assert parse_body(json.dumps({"a": sent}).encode()) == {"a": read}


@pytest.mark.parametrize("value", [{}, [], 1.5, "ab", {"a": []}])
def test_the_budget_is_charged_about_what_a_decoded_body_takes(value):
    body = json.dumps({"a": [value] * 10_000}, separators=",:").encode()
    tracemalloc.start()
    fields, taken = parse_body(body), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert fields and taken < 2 * decoded_size(body)


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 1), ([1, 2, 3], 1), (["a", "b", "c"], 3), ([[1], [2]], 2)]
)
def test_prompts_are_counted(prompt, count):
    route = find_route("/completion")
    assert WorkerRequest(None, route.path, route, {"prompt": prompt}).prompts == count


def test_a_forms_model_is_found_behind_a_file_that_names_another():
    file = b'Content-Disposition: form-data; name="model"\r\n\r\nother' * 50_000
    parts = [("file", ("a.wav", file)), ("model", (None, "a"))]
    request = httpx.Request("POST", "http://localhost", files=parts)
    kind = request.headers["content-type"].encode()
    assert model_of_form(request.read(), kind) == "a"
    assert model_of_form(b"no form", kind) is None
