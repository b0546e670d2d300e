"""Files that llama-server would accept, and then answer wrongly with."""

import json
import os
import shutil
import struct

import gguf
import pytest

from llamasup.events import Notice
from llamasup.models.gguf import read_header
from llamasup.plan.checks.contents import content_fault
from tiny_model import write_tiny_adapter, write_tiny_projector


def zeroed(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


def warnings(events):
    return [one.text for one in events if isinstance(one, Notice) and "damaged" in one.text]


@pytest.mark.parametrize("name", ["tiny", "embedder"])
@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda data: zeroed(data, len(data) // 2, len(data)), "zeros"),
        (lambda data: zeroed(data, len(data) * 49 // 50, len(data)), "zeros"),
        (lambda data: zeroed(data, len(data) // 2, len(data) * 7 // 10), "zeros"),
        (lambda data: data[: len(data) // 2] + data, "a second copy"),
        (lambda data: data[: len(data) * 2 // 3] * 2 + data, "a second copy"),
    ],
    ids=["half", "tail", "middle", "restarted", "restarted twice"],
)
def test_a_stopped_download_is_refused(request, refusal, tmp_path, name, damaged, cause):
    (path := tmp_path / "m.gguf").write_bytes(damaged(request.getfixturevalue(name).read_bytes()))
    assert cause in (text := refusal(path)) and "download or copy it again" in text


def test_a_projector_is_checked_too(refusal, tiny, tmp_path):
    data = (path := write_tiny_projector(tmp_path / "mmproj.gguf")).read_bytes()
    path.write_bytes(data[: len(data) // 2] + data)
    assert "a second copy" in refusal(tiny, "--mmproj", path)


def test_what_may_be_meant_is_named_and_runs(check, events, tiny, tmp_path):
    (longer := tmp_path / "longer.gguf").write_bytes(tiny.read_bytes() + b"signature" * 100)
    holed = shutil.copy(tiny, tmp_path / "holed.gguf")
    tensor = next(one for one in gguf.GGUFReader(tiny).tensors if "0.ffn_up" in one.name)
    with holed.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(tensor.n_bytes), tensor.data_offset)
    check(longer)
    check(holed)
    first, second = warnings(events)
    assert "900 bytes longer" in first and "blk.0.ffn_up.weight is zeros" in second


def test_whole_files_show_no_damage(tiny, embedder, reranker, shaped, tmp_path):
    made = write_tiny_adapter(tmp_path / "a.gguf"), write_tiny_projector(tmp_path / "p.gguf")
    for path in (tiny, embedder, reranker, shaped("dense"), *made):
        assert read_header(path).damage is None


def test_a_model_that_would_rank_at_random_is_refused(refusal, tiny, embedder, reranker, tmp_path):
    path = tmp_path / "reranker.gguf"
    path.write_bytes(reranker.read_bytes().replace(b"cls.weight", b"old.weight", 1))
    assert "without its pooler" in (text := refusal(path)) and "hf:OWNER/REPO" in text
    assert "no classifier" in refusal(embedder, "--rerank")
    assert "no classifier" in refusal(tiny, "--embedding", "--pooling", "rank")


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("--chat-template-file", json.dumps({"chat_template": "{{ messages }}"}), "is JSON"),
        ("--chat-template-file", "<!DOCTYPE html><pre>{{ messages }}</pre>", "web page"),
        ("--chat-template-file", "{{ prompt }}", "never reads `messages`"),
        ("--json-schema-file", '{"name": "a", "schema": {"type": "object"}}', "not a JSON schema"),
        ("--json-schema-file", '{"type": "json_schema", "json_schema": {}}', "not a JSON schema"),
        ("--mcp-servers-config", '{"servers": {}}', "names no servers"),
        ("--lookup-cache-static", "A text to draft from, and not its cache.", "not a lookup cache"),
        ("--lookup-cache-dynamic", "My notes", "not a lookup cache"),
        ("--log-file", "GGUF", "the log would damage"),
    ],
)
def test_a_file_of_another_kind_is_refused(refusal, tiny, tmp_path, option, text, cause):
    (tmp_path / "file").write_text(text)
    assert cause in refusal(tiny, option, tmp_path / "file")


def test_files_of_the_right_kind_pass(check, tiny, templates, tmp_path):
    (tmp_path / "cache").write_bytes(struct.pack("<7i", 1, 2, -1, -1, 1, 3, 1))
    (tmp_path / "schema").write_text('{"enum": ["a"]}')
    check(tiny, "-lcs", tmp_path / "cache", "-lcd", tmp_path / "new", "-jf", tmp_path / "schema")
    for template in templates.glob("*.jinja"):
        assert content_fault("chat_template_file", template) is None
