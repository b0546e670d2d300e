"""Options written as NAME = VALUE: the keys of a preset file, and llama-server's variables."""

from collections.abc import Iterable

from llamasup.integrations.importers.arguments import LOAD_SWITCHES
from llamasup.integrations.importers.result import Imported, Note
from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.generated import PINNED
from llamasup.options.model import FIELD_BY_SPELLING, spelled
from llamasup.options.readers import TRUTH

ON, OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
# Older presets have these switches, which the pinned build's help no longer describes.
_REMOVED = Flags(
    [
        Flag(("--mmap",), negations=("--no-mmap",), variable="LLAMA_ARG_MMAP"),
        Flag(("--mlock",), variable="LLAMA_ARG_MLOCK"),
        Flag(("--direct-io", "-dio"), 0, ("--no-direct-io", "-ndio"), variable="LLAMA_ARG_DIO"),
    ]
)


def option_for(key: str, flags: Flags) -> str:
    """Return the spelling of the option that a key or a variable sets, known or not."""
    for flag in (*flags.live, *_REMOVED):
        if flag.variable == key:
            return long_name(flag.names)
        if flag.negations and flag.variable == key.replace("LLAMA_ARG_NO_", "LLAMA_ARG_"):
            return long_name(flag.negations)
    return f"-{key}" if f"-{key}" in flags or f"-{key}" in LOAD_SWITCHES else spelled(key)


def as_arguments(
    result: Imported, where: str, pairs: Iterable[tuple[str, str]], flags: Flags
) -> list[str]:
    """Write pairs as a command line. Of two for one option, the later replaces the earlier."""
    latest: dict[str, tuple[str, str, Flag | None]] = {}
    for key, value in pairs:
        spelling = option_for(key, flags)
        pinned = PINNED.get(FIELD_BY_SPELLING.get(spelling, ""))
        flag = pinned or flags.by_spelling.get(spelling) or _REMOVED.by_spelling.get(spelling)
        latest[flag.names[0] if flag else spelling] = spelling, value, flag
    argv = []
    for spelling, value, flag in latest.values():
        if flag is None or flag.arity == 1:
            argv.append(f"{spelling}={value}")
        elif flag.arity > 1:
            argv += [spelling, *value.split()]
        else:
            is_negated = spelling in flag.negations
            is_set = value in ON if is_negated else value not in OFF
            note_a_surprise(result, where, spelling.lstrip("-"), value, is_set)
            if spellings := flag.names if is_set != is_negated else flag.negations:
                argv.append(long_name(spellings))
    return argv


def note_a_surprise(result: Imported, where: str, key: str, value: str, is_on: bool) -> None:
    """llama-server knows only four words each for on and off, and only in lower case."""
    if TRUTH.get(value.lower()) != is_on:
        text = f"llama-server reads {key} = {value} as {str(is_on).lower()}, so that was written."
        result.note(Note.CHANGED, where, text)
