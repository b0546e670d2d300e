"""Model files: named for what they are before any launch."""

import gguf
import pytest

from llamasup.models.gguf import read_header
from llamasup.models.tensor_types import TENSOR_TYPES
from running import chat
from tiny_model import write_tiny_model


def test_the_header_is_what_the_gguf_package_reads(tiny):
    fields = gguf.GGUFReader(tiny).fields
    expected = {
        key: field.contents()
        for key, field in fields.items()
        if len(field.types) == 1 and not key.startswith("GGUF.")
    }
    metadata = read_header(tiny).metadata
    assert {key: value for key, value in metadata.items() if type(value) is not tuple} == expected


def test_tensor_sizes_are_those_of_the_gguf_package():
    theirs = {int(kind): (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    shared = theirs.keys() & TENSOR_TYPES.keys()
    assert len(shared) > 30
    assert [TENSOR_TYPES[kind] for kind in shared] == [theirs[kind] for kind in shared]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:10], "cut short: it ends inside its header"),
        (lambda whole: whole[:2000], "cut short: it ends inside its header"),
        (lambda whole: whole[:-1], "cut short: it has"),
        (lambda whole: b"PK" + whole, "not a GGUF file"),
        (lambda whole: b"<!doctype html>", "web page"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda whole: b"GGUF\1\0\0\0" + whole[8:], "its version is 1"),
        (lambda whole: whole[:8] + b"\xff" * 8 + whole[16:], "damaged header"),
    ],
)
def test_a_bad_file_is_named_as_such(refusal, tiny, tmp_path, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(tiny.read_bytes()))
    assert cause in refusal(tmp_path / "bad.gguf")


def test_what_is_no_file_is_named_as_such(refusal, tmp_path):
    assert "does not exist" in refusal(tmp_path / "missing.gguf")
    assert "is a folder" in refusal(tmp_path)
    assert "write hf:owner/repo" in refusal("owner/repo")


@pytest.fixture
def shards(tmp_path):
    write_tiny_model(tmp_path / "split.gguf", tensors_per_shard=8)
    return sorted(tmp_path.glob("split-*.gguf"))


def test_a_split_model_serves(launch, shards):
    assert len(shards) == 3
    assert launch(shards[0]).http.post("/v1/chat/completions", json=chat(2)).status_code == 200


def test_a_later_shard_stands_for_its_model(check, shards):
    assert check(shards[1]).argv == check(shards[0]).argv


def test_each_shard_is_checked(refusal, shards):
    shards[2].write_bytes(shards[2].read_bytes()[:-100])
    assert f"{shards[2]} is cut short" in refusal(shards[0])
    shards[1].unlink()
    assert f"lacks {shards[1].name}" in refusal(shards[0])
