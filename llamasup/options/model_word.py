"""Deciding whether a word is a model's file, a name on this machine or a model on the hub."""

import os
import re
from enum import Enum, auto
from pathlib import Path

from llamasup.options.readers import HUB_PREFIX

_AS_OLLAMA_WRITES_IT = re.compile(
    r"(?:hf|huggingface)\.co/(\w[\w.-]*/\w[\w.-]*)(?::latest|(:[\w.-]+))?", re.ASCII
)


class Word(Enum):
    HUB = auto()  # hf:OWNER/REPO[:QUANT]
    NAME = auto()  # as `llamasup list` shows it, such as qwen3:8b or hf.co/OWNER/REPO
    GGUF = auto()  # a path that ends in .gguf
    OTHER = auto()  # another path, or a short name such as qwen3, which only a search can tell


def classify(word: str | Path, folder: Path = Path()) -> Word:
    """A path that exists in `folder` wins over a name. Only a string can be for the hub."""
    if isinstance(word, str) and word.startswith(HUB_PREFIX):
        return Word.HUB
    written = str(word)
    is_a_path = written.startswith("/") or "\\" in written
    looks_like_a_name = not is_a_path and (":" in written or hub_spelling(written))
    if looks_like_a_name and not os.path.lexists(folder / word):
        return Word.NAME
    return Word.GGUF if written.lower().endswith(".gguf") else Word.OTHER


def hub_spelling(name: str) -> str | None:
    """Turn hf.co/OWNER/REPO[:QUANT] into hf:OWNER/REPO[:QUANT]."""
    match = _AS_OLLAMA_WRITES_IT.fullmatch(name)
    return f"{HUB_PREFIX}{match[1]}{match[2] or ''}" if match else None
