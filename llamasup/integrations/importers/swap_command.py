"""Splitting a llama-swap `cmd` into words, as its internal/config/commands.go does."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from llamasup.integrations.importers.swap_yaml import expanded

# llama-swap splits by the rules of the system that it runs on, which only a path can tell us.
_WINDOWS_PATH = re.compile(r"""(?<![^\s"=])[A-Za-z]:\\|\\[\w.-]+\.(exe|gguf)(?![^\s"])""")


def split_command(command: object, macros: Mapping[str, Any]) -> list[str]:
    """Raise ValueError for an unknown macro or an open quote."""
    # A comment may name a macro, and a macro may hold comments.
    text = _without_comments(expanded(_without_comments(str(command or "")), macros))
    text = re.sub(r"\\[ \t]*$", " ", text, flags=re.MULTILINE)
    is_for_windows = bool(_WINDOWS_PATH.search(text))
    if is_for_windows:  # There, a backslash escapes nothing unless it leads up to a double quote.
        text = re.sub(r'\\+(?![\\"])', lambda run: run[0] * 2, text)
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if is_for_windows:
        words.quotes = '"'
    try:
        return list(words)
    except ValueError:
        raise ValueError("a quote in its cmd is never closed") from None


def _without_comments(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))
