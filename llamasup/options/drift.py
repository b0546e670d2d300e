"""What to say about an option that a binary does not take. Nothing is rewritten quietly."""

import difflib
from collections.abc import Iterable

_CHANGES = {
    ("--tensor-read-lazy",): "Use --lazy-mode, which takes the same values.",
    ("--draft", "--draft-n", "--draft-max"): (
        "Use --spec-draft-n-max for a draft model, or --spec-ngram-mod-n-max."
    ),
    ("--draft-min", "--draft-n-min"): (
        "Use --spec-draft-n-min for a draft model, or --spec-ngram-mod-n-min."
    ),
    ("--spec-ngram-size-n",): "Use the method's own, such as --spec-ngram-simple-size-n.",
    ("--spec-ngram-size-m",): "Use the method's own, such as --spec-ngram-simple-size-m.",
    ("--spec-ngram-min-hits",): "Use the method's own, such as --spec-ngram-simple-min-hits.",
    ("--no-mmap",): "Use --load-mode none.",
    ("--mmap",): "Use --load-mode mmap.",
    ("--mlock",): "Use --load-mode mmap+mlock, or --load-mode mlock to do without mmap.",
    ("--direct-io", "-dio"): "Use --load-mode dio.",
    ("--no-direct-io", "-ndio"): "Leave it out; only --load-mode dio uses direct I/O.",
    ("--checkpoint-every-n-tokens", "-cpent"): "The nearest is --checkpoint-min-step.",
    (
        *("--defrag-thold", "-dt", "--verbose-prompt", "--ctx-size-draft", "-cd", "--spec-replace"),
        *("--model-vocoder", "-mv", "--tts-use-guide-tokens"),
    ): "Leave it out; nothing replaces it.",
}
REPLACEMENTS = {name: advice for names, advice in _CHANGES.items() for name in names}


def not_an_option(spelling: str, known: Iterable[str]) -> str:
    """The fault for a spelling that is unknown, or listed only as removed."""
    if advice := REPLACEMENTS.get(spelling):
        return f"{spelling} was removed from llama-server. {advice}"
    nearest = difflib.get_close_matches(spelling, [name for name in known if name != spelling], n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else "Its --help lists what it takes."
    return f"{spelling} is not an option of this llama-server. {advice}"
