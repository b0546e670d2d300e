"""What a vocabulary tells without a tokenizer: the fewest tokens of a text, and infill."""

import functools
import re
import string
from dataclasses import dataclass
from pathlib import Path

from llamasup.models.gguf import REMEMBERED_HEADERS, file_version, read_header, read_tokens

# These keep every byte but white space. Others make one token of any run that they do not know.
_KEEP_BYTES = ("gpt2", "llama", "gemma4")
_KEEP_WORDS = (*_KEEP_BYTES, "bert", "t5")
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_AS_LETTER = bytes.maketrans(_ALPHANUMERIC, b"a" * len(_ALPHANUMERIC))
_SPACES = ("Ġ".encode(), "▁".encode())  # as vocabularies spell them
_INFILL_KEYS = ("fim_pre", "prefix")
# Where the header names no such token, llama.cpp looks for it by these spellings.
_INFILL = re.compile(r"(▁)?<(PRE|\W*(plamo:)?((fim|code).)?prefix\W*|\W+fim▁begin\W+)>".encode())


@dataclass(frozen=True)
class TokenSize:
    """The most that any one token of a vocabulary stands for; 0 if there is no bound."""

    length: int  # in bytes
    words: int

    def fewest_tokens(self, text: str) -> int:
        data = text.encode(errors="replace")
        visible = len(data.translate(None, string.whitespace.encode()))
        by_length = visible // self.length if self.length else 0
        return max(by_length, _words(data) // self.words if self.words else 0)


def token_size(model: Path) -> TokenSize:
    """Raises InputError if the file cannot be read."""
    return _token_size(model, file_version(model))


@functools.lru_cache(maxsize=REMEMBERED_HEADERS)
def _token_size(model: Path, _version: object) -> TokenSize:
    kind, length, words = read_header(model).text("tokenizer.ggml.model"), 0, 0
    for token in read_tokens(model) if kind in _KEEP_WORDS else ():
        length = max(length, len(token))
        for space in _SPACES:
            token = token.replace(space, b" ")
        # The space before a token's first word may be in the token before it.
        words = max(words, _words(b" " + token))
    return TokenSize(length if kind in _KEEP_BYTES else 0, words)


def _words(data: bytes) -> int:
    """Count the letters and digits that follow a space."""
    return data.translate(_AS_LETTER).count(b" a")


def can_infill(model: Path) -> bool:
    """Whether it has the token that opens a prompt for filling in the middle."""
    return _can_infill(model, file_version(model))


@functools.lru_cache(maxsize=REMEMBERED_HEADERS)
def _can_infill(model: Path, _version: object) -> bool:
    ids = (read_header(model).count(f"tokenizer.ggml.{one}_token_id") for one in _INFILL_KEYS)
    return any(one is not None for one in ids) or any(map(_INFILL.fullmatch, read_tokens(model)))
