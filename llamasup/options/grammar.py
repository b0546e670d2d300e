"""Checking a GBNF grammar, which llama-server first parses after the load, and aborts on.

Only what is surely wrong is reported. Token names and the server's size limits are left to it.
"""

import graphlib
import re
from dataclasses import dataclass, field

_CHARACTER = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])"""
_TERMINAL = rf'"(?:{_CHARACTER}|[^"\\])*"|\[(?:{_CHARACTER}|[^\]\\])*\]|!?<[^>]*>|\.'
_NAME = r"[A-Za-z0-9-]+"
_REPEAT = r"[*+?]|\{\s*(\d{1,9})\s*(?:,\s*(\d{0,9})\s*)?\}"
_BLANK = r"(?:[ \t]|#[^\r\n]*)*"
_BLANK_LINES = r"(?:[ \t\r\n]|#[^\r\n]*)*"


def grammar_fault(text: str) -> str | None:
    """What is wrong with a grammar, or None."""
    if text.startswith("%llguidance"):  # another language, for builds that have it
        return None
    try:
        _Reader(text).check()
    except ValueError as error:
        return f"is not a valid GBNF grammar: {error}."
    except RecursionError:
        return "is nested too deeply. Split it into rules."
    return None


@dataclass
class _Start:
    """How a piece of grammar can begin."""

    rules: set[str] = field(default_factory=set)
    may_be_empty: bool = True


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._used = {"root"}

    def check(self) -> None:
        starts = {}
        while self._take(_BLANK_LINES) and self._position < len(self._text):
            name = self._expect(_NAME, "a rule's name")
            self._expect(f"{_BLANK}::={_BLANK_LINES}", "::=")
            starts[name] = self._alternatives(_BLANK).rules
            self._expect(r"[\r\n]|\Z", "a closed string or class, a rule, or the end of the line")
        if undefined := sorted(self._used - starts.keys()):
            raise ValueError(f"the rule {undefined[0]} is missing. Define it")
        try:
            graphlib.TopologicalSorter(starts).prepare()
        except graphlib.CycleError as error:
            rule = error.args[1][0]
            raise ValueError(f"the rule {rule} begins with itself. Use * or + instead") from None

    def _alternatives(self, blank: str) -> _Start:
        start = self._sequence(blank)
        while self._take(rf"\|{_BLANK_LINES}"):
            other = self._sequence(blank)
            start = _Start(start.rules | other.rules, start.may_be_empty or other.may_be_empty)
        return start

    def _sequence(self, blank: str) -> _Start:
        start = _Start()
        while item := self._item(blank):
            if start.may_be_empty:
                start = _Start(start.rules | item.rules, item.may_be_empty)
        return start

    def _item(self, blank: str) -> _Start | None:
        if terminal := self._take(_TERMINAL):
            item = _Start(may_be_empty=terminal[0] == '""')
        elif name := self._take(_NAME):
            self._used.add(name[0])
            item = _Start({name[0]}, may_be_empty=False)
        elif self._take(rf"\({_BLANK_LINES}"):
            item = self._alternatives(_BLANK_LINES)
            self._expect(r"\)", "a closing )")
        else:
            return None
        while self._take(blank) and (repeat := self._take(_REPEAT)):
            if repeat[2] and int(repeat[2]) < int(repeat[1]):
                raise ValueError(f"{repeat[0]} counts backwards. Swap its numbers")
            if repeat[0] in ("*", "?") and self._take(f"{blank}[*+]"):
                raise ValueError(f"{repeat[0]} is itself repeated, without end. Keep one sign")
            item.may_be_empty |= repeat[0] in ("*", "?") or repeat[1] == "0"
        return item

    def _take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _expect(self, pattern: str, wanted: str) -> str:
        if match := self._take(pattern):
            return match[0]
        line = self._text.count("\n", 0, self._position) + 1
        found = self._text[self._position :].partition("\n")[0][:30]
        raise ValueError(f"line {line} has {found!r}. Write {wanted} there")
