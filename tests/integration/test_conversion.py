"""Real models from the hub keep all their parts, also where the cache has an earlier conversion."""

import base64
import json
import shutil
import struct
import zlib
from pathlib import Path

import gguf
import pytest

from llamasup.errors import InputError
from llamasup.models.convert import Source, cached_conversions, convert
from llamasup.system.folders import cache_folder
from running import CHAT, llamasup

pytestmark = pytest.mark.timeout(1800)  # The first conversion installs torch.

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def png(colour, side=64):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes(colour) * side) * side))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.fixture
def earlier(hub_model, tmp_path, monkeypatch):
    """Move to a cache that has only this model's file, as llamasup 0.1.0 stored it."""

    def store(repository):
        model, shared = hub_model(repository), cache_folder()
        monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path))
        copy = cache_folder() / model.relative_to(shared)
        copy.parent.mkdir(parents=True)
        for name in ("environments", "llama.cpp"):
            (cache_folder() / name).symlink_to(shared / name)
        return Path(shutil.copy(model, copy))

    return store


def checked(repository, *words, **variables):
    result = llamasup("check", f"hf:{repository}", "--json", *words, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["argv"], result.stderr


def test_without_git_nothing_is_downloaded_to_convert(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    source = Source("owner/repo", "0" * 40, [], lambda: pytest.fail("It was downloaded."))
    with pytest.raises(InputError, match="Converting owner/repo needs git"):
        convert(source, None, False, print)


def test_a_vision_model_sees(launch):
    running = launch(f"hf:{VISION}", wait=False).ready(seconds=1700)
    url = f"data:image/png;base64,{base64.b64encode(png((255, 0, 0))).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What color is this image?"},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 20, "temperature": 0}
    reply = running.http.post(CHAT, json=body, timeout=1000).json()
    assert "red" in reply["choices"][0]["message"]["content"].lower()


def test_an_earlier_vision_model_gets_only_its_projector_converted(earlier):
    model = earlier(VISION)
    written = model.stat().st_mtime_ns
    assert "--mmproj" not in checked(VISION, "--no-mmproj")[0]
    [conversion] = cached_conversions()
    assert conversion.is_outdated
    argv, _ = checked(VISION)
    assert str(conversion.projector) in argv
    assert not conversion.is_outdated
    assert model.stat().st_mtime_ns == written


def test_an_earlier_reranker_is_converted_again_once(earlier):
    model = earlier(RERANKER)
    # Without its pooler and without a record, the file is what the stock converter wrote.
    model.write_bytes(model.read_bytes().replace(b"cls.weight", b"old.weight", 1))
    [conversion] = cached_conversions()
    assert conversion.is_outdated
    assert "converted again" in checked(RERANKER)[1]
    assert "cls.weight" in {one.name for one in gguf.GGUFReader(model).tensors}
    assert "converted" not in checked(RERANKER)[1]


def test_an_earlier_conversion_that_was_right_stays(earlier, tmp_path):
    model = earlier(EMBEDDER)
    written = model.stat().st_mtime_ns
    assert not cached_conversions()[0].is_outdated
    assert str(model) in checked(EMBEDDER)[0]
    # It needs neither the hub nor the safetensors.
    assert str(model) in checked(EMBEDDER, "--offline", HF_HUB_CACHE=str(tmp_path / "empty"))[0]
    assert model.stat().st_mtime_ns == written
