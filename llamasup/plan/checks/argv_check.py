"""The last check: a dry run through the binary's own parser."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from llamasup.binary.probe import dry_run
from llamasup.errors import Fault
from llamasup.options.model import FIELD_BY_SPELLING
from llamasup.options.render import Argument

# Parsing these connects to other hosts, or makes a folder.
_SIDE_EFFECTS = ("rpc", "log_prompts_dir")


def parser_faults(
    binary: Path, arguments: Sequence[Argument], environment: Mapping[str, str]
) -> list[Fault]:
    """Collect every complaint. The parser stops at one, so it is run again without that flag."""
    remaining = [argument.words for argument in arguments if argument.option not in _SIDE_EFFECTS]
    faults: list[Fault] = []
    while complaint := dry_run(binary, [word for use in remaining for word in use], environment):
        named = re.search(r'while handling argument "(.+?)": (.*?)\n\nusage:', complaint, re.DOTALL)
        if named is None or all(use[0] != named[1] for use in remaining):
            # Only llama-server's own text can say which options such a complaint concerns.
            flags = re.findall(r"(?<!\S)--[\w-]+", text := _plain(complaint))
            fields = filter(None, map(FIELD_BY_SPELLING.get, flags))
            return [*faults, Fault(f"llama-server refuses these options: {text}", *fields)]
        text = f"{named[1]} is refused by llama-server: {_plain(named[2])}{_hint(named[1])}"
        faults.append(Fault(text, FIELD_BY_SPELLING.get(named[1], named[1])))
        remaining = [use for use in remaining if use[0] != named[1]]
    return faults


def _plain(complaint: str) -> str:
    lines = [re.sub(r"^[\d.]{12,} \w ", "", line) for line in complaint.strip().splitlines()]
    kept = [line[:200] for line in lines if line.strip() and not line.startswith("warning:")]
    return "\n".join(kept if len(kept) <= 6 else [*kept[:4], *kept[-2:]])


def _hint(flag: str) -> str:
    if "device" in flag or "override-tensor" in flag:
        return ". The binary's --list-devices shows the names that it knows."
    return ". Correct its value."
