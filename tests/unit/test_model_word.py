"""What a word for a model stands for."""

from pathlib import Path

import pytest

from llamasup.options.model_word import Word, classify


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("hf:owner/repo:Q4_0", Word.HUB),
        (Path("hf:owner/repo"), Word.NAME),
        ("hf.co/owner/repo", Word.NAME),
        ("qwen3:8b", Word.NAME),
        ("absent:8b.gguf", Word.NAME),
        ("present:8b.gguf", Word.GGUF),
        ("/models/a:b.GGUF", Word.GGUF),
        ("C:\\models\\a.gguf", Word.GGUF),
        ("present:8b", Word.OTHER),
        ("qwen3", Word.OTHER),
        ("llamasup.toml", Word.OTHER),
    ],
)
def test_a_word_has_one_meaning(word, expected, tmp_path):
    for name in ("present:8b", "present:8b.gguf"):
        (tmp_path / name).touch()
    assert classify(word, tmp_path) is expected
