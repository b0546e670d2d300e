"""Upstream's breaking changes. Error messages and docs/upstream-changes.md both come from here."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Removal:
    names: tuple[str, ...]
    by: str  # the first build that was seen without them
    advice: str

    @property
    def successors(self) -> list[str]:
        """The options that do its job now."""
        return re.findall(r"--[\w-]+", self.advice) if self.advice.startswith("Use ") else []


_NOTHING = "Leave it out; nothing replaces it."
REMOVALS = (
    Removal(("--tensor-read-lazy",), "1.0.0", "Use --lazy-mode, which takes the same values."),
    Removal(("--no-mmap",), "1.0.0", "Use --load-mode none."),
    Removal(("--mmap",), "1.0.0", "Use --load-mode mmap."),
    Removal(
        ("--mlock",), "1.0.0", "Use --load-mode mmap+mlock, or mlock alone to do without mmap."
    ),
    Removal(("--direct-io", "-dio"), "1.0.0", "Use --load-mode dio."),
    Removal(
        ("--no-direct-io", "-ndio"), "1.0.0", "Leave it out; direct I/O is off unless asked for."
    ),
    Removal(
        ("--checkpoint-every-n-tokens", "-cpent"), "1.0.0", "The nearest is --checkpoint-min-step."
    ),
    Removal(("--defrag-thold", "-dt"), "1.0.0", _NOTHING),
    Removal(("--model-vocoder", "-mv", "--tts-use-guide-tokens"), "1.0.0", _NOTHING),
    Removal(
        ("--draft-max", "--draft", "--draft-n"),
        "b9222",
        "Use --spec-draft-n-max for a draft model, or --spec-ngram-mod-n-max.",
    ),
    Removal(
        ("--draft-min", "--draft-n-min"),
        "b9222",
        "Use --spec-draft-n-min for a draft model, or --spec-ngram-mod-n-min.",
    ),
    *(
        Removal(
            (f"--spec-ngram-{setting}",),
            "b9222",
            f"Use the method's own, such as --spec-ngram-simple-{setting}.",
        )
        for setting in ("size-n", "size-m", "min-hits")
    ),
    Removal(("--verbose-prompt", "--ctx-size-draft", "-cd", "--spec-replace"), "b9222", _NOTHING),
)
REMOVAL_BY_SPELLING = {name: removal for removal in REMOVALS for name in removal.names}


def removed(spelling: str, known: Collection[str]) -> str | None:
    """The fault for a removed option, unless this binary is from before its successor too."""
    removal = REMOVAL_BY_SPELLING.get(spelling)
    if removal and all(successor in known for successor in removal.successors):
        return f"{spelling} was removed from llama-server. {removal.advice}"
    return None


def predecessors(spelling: str, known: Collection[str]) -> list[str]:
    """The options that did this one's job in an older binary."""
    return [
        one.names[0] for one in REMOVALS if spelling in one.successors and one.names[0] in known
    ]


def not_an_option(spelling: str, known: Collection[str]) -> str:
    """The fault for a spelling that is not among the `known` ones."""
    opposite = f"--{spelling[5:]}" if spelling.startswith("--no-") else f"--no-{spelling[2:]}"
    nearest = difflib.get_close_matches(spelling, [name for name in known if name != opposite], n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else "`llamasup options` lists them."
    return removed(spelling, known) or f"{spelling} is not an option of this llama-server. {advice}"
