"""The options of one llama-server binary, read from its --help."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_DESCRIPTION_COLUMN = 40
_HEAD = re.compile(r"(?P<names>--?\w[\w.-]*(?:, +--?\w[\w.-]*)*)(?: +(?P<hint>\S.*))?")


@dataclass(frozen=True)
class Flag:
    """One entry of a help text."""

    names: tuple[str, ...]
    arity: int = 0
    negations: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    removed: bool = False  # still listed, but always refused
    hint: str = ""
    description: str = ""
    variable: str | None = None

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.names + self.negations

    @property
    def listed_choices(self) -> tuple[str, ...]:
        """The choices, or else the bullet points, which may leave some out."""
        bullets = re.findall(r"^- ([\w+-]+)(?: \(default\))?:", self.description, re.MULTILINE)
        return self.choices or tuple(bullets)

    @property
    def default(self) -> str | None:
        """As the description states it, which is not always true."""
        match = re.search(r"default: +([^,;()]+)", " ".join(self.description.split()))
        return (match[1].strip(" '\"") or None) if match else None


class Flags:
    """The entries of a help text. Those that still work are found by any of their spellings."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self._flags = tuple(flags)
        self.live = tuple(flag for flag in self._flags if not flag.removed)
        self.by_spelling = {name: flag for flag in self.live for name in flag.spellings}

    def __iter__(self) -> Iterator[Flag]:
        return iter(self._flags)

    def __contains__(self, spelling: str) -> bool:
        return spelling in self.by_spelling

    def has_any(self, spellings: Iterable[str]) -> bool:
        return any(spelling in self for spelling in spellings)


def long_name(spellings: Iterable[str]) -> str:
    """The first long spelling, since the short ones are irregular."""
    return min(spellings, key=lambda spelling: not spelling.startswith("--"))


def parse_help(text: str) -> Flags:
    """Read a help text. Raises ValueError rather than skip what it does not understand."""
    entries: list[tuple[str, list[str]]] = []
    for number, line in enumerate(text.splitlines(), start=1):
        if not line.strip() or re.fullmatch(r"-{5} .* -{5}", line):
            continue
        if line.startswith("-"):
            # A short head is padded and shares its line; a long one has the line to itself.
            shared = line[_DESCRIPTION_COLUMN - 3 : _DESCRIPTION_COLUMN] == "   "
            cut = _DESCRIPTION_COLUMN if shared else len(line)
            entries.append((line[:cut].strip(), [line[cut:]]))
        elif entries and line.startswith(" " * _DESCRIPTION_COLUMN):
            entries[-1][1].append(line.strip())
        else:
            raise ValueError(f"line {number} is neither an option nor a description: {line!r}")
    flags = Flags(_flag(head, lines) for head, lines in entries)
    # One from the start, the middle and the end of every help text that is known.
    if missing := [
        name for name in ("--model", "--host", "--chat-template-file") if name not in flags
    ]:
        raise ValueError(f"it does not list {missing[0]}")
    return flags


def _flag(head: str, lines: list[str]) -> Flag:
    match = _HEAD.fullmatch(head)
    if match is None:
        raise ValueError(f"cannot read the option {head!r}")
    spellings = re.split(r", +", match["names"])
    hint = match["hint"] or ""
    variable = re.fullmatch(r"\(env: (\w+)\)", lines[-1])
    description = "\n".join(lines[:-1] if variable else lines).strip()
    boundary = _first_negation(spellings)
    return Flag(
        names=tuple(spellings[:boundary]),
        negations=tuple(spellings[boundary:]),
        arity=len(re.sub(r"<[^>]*>", "X", hint).split()),
        choices=_choices(hint, description),
        removed=description.startswith("the argument has been removed"),
        hint=hint,
        description=description,
        variable=variable[1] if variable else None,
    )


def _first_negation(spellings: list[str]) -> int:
    """Twins share an entry, positives first, and nothing marks where the negatives begin."""
    negative = [index for index, name in enumerate(spellings) if name.startswith("--no-")]
    if not negative or long_name(spellings).startswith("--no-"):
        return len(spellings)  # no twin; a lone --no-x is a plain switch
    first = negative[0]
    while re.match(r"-n", spellings[first - 1]):  # short negatives: -nkvo, -no-kvu
        first -= 1
    return first


def _choices(hint: str, description: str) -> tuple[str, ...]:
    """The choices that the text presents as complete. Its bullet lists are not."""
    if match := re.fullmatch(r"\{(.+,.+)\}|\[(.+\|.+)\]|([a-z][\w-]*(?:,[a-z][\w-]*)+)", hint):
        return tuple(re.split(r"[,|]", match[1] or match[2] or match[3]))
    if match := re.search(r"allowed values:([^(]*)", description):
        return tuple(choice.strip() for choice in match[1].split(","))
    return ()
