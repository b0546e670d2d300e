"""From llama-server's arguments to the keys of a model's table."""

import enum
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from pydantic import SecretStr

from llamasup.integrations.importers.result import Imported, Note, Table
from llamasup.options import roles
from llamasup.options.argv import NO_MODEL, parse_words
from llamasup.options.flags import Flags
from llamasup.options.model import FIELD_BY_SPELLING, flag_name, given, spelled, type_parts
from llamasup.options.readers import LogitBias, ScaledFile
from llamasup.options.removed import REMOVAL_BY_SPELLING
from llamasup.options.settings import setting_flag

_PLUMBING = ("host", "port")  # These only connect the other program to its workers.
# --load-mode has replaced these switches. Each leads to what it sets, and to its value.
LOAD_SWITCHES = {
    "--mmap": ("mmap", True),
    "--no-mmap": ("mmap", False),
    "--mlock": ("mlock", True),
    **dict.fromkeys(("--direct-io", "-dio"), ("dio", True)),
    **dict.fromkeys(("--no-direct-io", "-ndio"), ("dio", False)),
}


def read_arguments(result: Imported, where: str, argv: Sequence[str], flags: Flags) -> Table:
    """Convert the options of a binary that has these flags. What is left out is noted."""
    argv = _with_load_mode(result, where, argv, flags)
    argv = list(_with_exact_values(result, where, _renamed(argv, flags)))
    line = parse_words(argv, flags)
    for fault in line.faults:
        if fault is not NO_MODEL:
            result.leave_out(where, fault)
    for name in line.own:
        result.leave_out(where, f"{setting_flag(name)} is not an option of llama-server.")
    table: Table = {}
    for name, value in given(line.options).items():
        if name == "extra":
            table[name] = {flag: _extra(words) for flag, words in value}
        elif name not in roles.PROXY | roles.LOG:
            table[key_of(name)] = plain_value(value, result.folder)
        elif name not in _PLUMBING:
            advice = "is for the whole server here. Set it at the top if you want it."
            risk = " Until then, this model needs no key." * name.startswith("api_key")
            result.leave_out(where, f"{flag_name(name)} {advice}{risk}")
    return table


def key_of(field: str) -> str:
    return flag_name(field).lstrip("-")


def _with_load_mode(result: Imported, where: str, argv: Sequence[str], flags: Flags) -> list[str]:
    if "--load-mode" not in flags:
        return list(argv)
    old = [word for word in argv if word in LOAD_SWITCHES and word not in flags]
    rest = [word for word in argv if word not in old]
    state = dict(LOAD_SWITCHES[word] for word in old)
    if state.get("dio"):
        mode = "dio"
        if state.get("mlock"):
            result.leave_out(where, "--mlock, as no --load-mode has both that and direct I/O.")
    elif state.get("mlock"):
        mode = "mmap+mlock" if state.get("mmap", True) else "mlock"
    elif "mmap" in state:
        mode = "mmap" if state["mmap"] else "none"
    else:
        return rest
    return ["--load-mode", mode, *rest]


def _renamed(argv: Sequence[str], flags: Flags) -> list[str]:
    """Replace each removed option that has a successor with the same meaning."""
    has_ngram_mod = any("ngram-mod" in word for word in argv)

    def current(word: str) -> str:
        name, equals, value = word.partition("=")
        removal = REMOVAL_BY_SPELLING.get(name)
        if not removal or name in flags or not name.startswith(("--draft", "--tensor-read")):
            return word
        successor = removal.successors[-1 if has_ngram_mod else 0]
        return successor + equals + value if successor in flags else word

    return list(map(current, argv))


def _with_exact_values(result: Imported, where: str, argv: Sequence[str]) -> Iterator[str]:
    """Spell out the values that llama-server accepts and our stricter parser does not."""
    for before, word, after in zip(["", *argv], argv, [*argv[1:], "-"], strict=False):
        name, equals, value = word.partition("=")
        flag = name if equals else before
        number = re.fullmatch(r"([+-]?\d+)\.(\d*)", value if equals else word)
        if number and _takes_a_whole_number(flag):
            if number[2].strip("0"):
                text = f"llama-server reads {flag} {number[0]} as {number[1]}, so that was written."
                result.note(Note.CHANGED, where, text)
            yield word.removesuffix(number[0]) + number[1]
        else:
            yield word
        if word in ("-fa", "--flash-attn") and re.match(r"--?[A-Za-z]|-$", after):
            yield "on"  # It used to be a switch.


def _takes_a_whole_number(flag: str) -> bool:
    field = FIELD_BY_SPELLING.get(spelled(flag)) if flag.startswith("-") else None
    return field is not None and int in type_parts(field)


def _extra(words: bool | tuple[str, ...]) -> object:
    return words if isinstance(words, bool) else words[0] if len(words) == 1 else list(words)


def plain_value(value: object, folder: Path) -> object:
    """Return an option's value as a config holds it, with relative paths taken from `folder`."""
    match value:
        case Path():
            return _anchored(value, folder)
        case enum.Enum():
            return value.value
        case SecretStr():
            return value.get_secret_value()
        case ScaledFile(path, scale):
            return f"{_anchored(path, folder)}:{scale}"
        case LogitBias(token, bias):
            return f"{token}{bias:+}"
        case tuple():
            return [plain_value(item, folder) for item in value]
    return value


def _anchored(path: Path, folder: Path) -> str:
    """A Windows path with a drive stays as written, since only its owner knows where that is."""
    on_windows = PureWindowsPath(path)
    return str(path if on_windows.drive else folder / on_windows.as_posix())
