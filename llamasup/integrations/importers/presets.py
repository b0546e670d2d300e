"""llama-server's preset file (--models-preset), which is close to INI."""

import re
from pathlib import Path

from llamasup.errors import InputError
from llamasup.integrations.importers.result import Imported, Table
from llamasup.options.generated import PINNED
from llamasup.options.model import FIELD_BY_SPELLING, spelled
from llamasup.options.readers import TRUTH

_SECTION = re.compile(r"\[\s*([^\]]+?)\s*\]\s*(?:[;#].*)?")
_PAIR = re.compile(r"([A-Za-z_][\w.-]*)\s*=\s*([^;#]*?)\s*(?:[;#].*)?")
_SHARED, _UNNAMED = "*", "default"


def import_presets(file: Path, text: str, variables: dict[str, str]) -> Imported:
    """`variables` gives the option that each of llama-server's variables sets."""
    result = Imported(file.absolute().parent)
    sections = _parse(file, text)
    sections[_UNNAMED].pop("version", None)
    result.defaults = _table(result, "[*]", sections.pop(_SHARED, {}), variables)
    for name, pairs in sections.items():
        if pairs or name != _UNNAMED:
            table = _table(result, name, pairs, variables)
            # The router finds such a section's model in its cache of downloads.
            if not {"model", "hf-repo"} & table.keys() and re.fullmatch(r"[\w.-]+/[\w.:-]+", name):
                table["model"] = f"hf:{name}"
            result.add_model(name, table)
    return result


def is_a_preset_file(text: str) -> bool:
    return any(_SECTION.fullmatch(line) for line in text.splitlines())


def _parse(file: Path, text: str) -> dict[str, dict[str, str]]:
    """Not configparser: here a comment needs no space before it, and keys may precede sections."""
    sections: dict[str, dict[str, str]] = {_UNNAMED: {}}
    pairs = sections[_UNNAMED]
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if section := _SECTION.fullmatch(line):
            pairs = sections[section[1]] = {}
        elif pair := _PAIR.fullmatch(line):
            pairs[pair[1]] = pair[2]
        elif line and line[0] not in ";#":
            raise InputError(
                f"{file}:{number}: This is no [section], key = value or comment. Mend it."
            )
    return sections


def _table(result: Imported, where: str, pairs: dict[str, str], variables: dict[str, str]) -> Table:
    table: Table = {}
    switches = []  # two that are one option today
    for key, value in pairs.items():
        flag = variables.get(key) or spelled(key)
        known = PINNED.get(FIELD_BY_SPELLING.get(flag, ""))
        if key == "load-on-startup":
            table["preload"] = TRUTH.get(value.lower(), False)
        elif known is None and key in ("stop-timeout", "dedup-cache-models"):
            result.leave_out(where, f"{key} has no counterpart.")
        elif flag in ("--no-mmap", "--mlock") and TRUTH.get(value.lower()):
            switches.append(flag)
        elif known is None or known.arity == 1:
            table |= result.options(where, [f"{flag}={value}"])
        elif known.arity > 1:
            table |= result.options(where, [flag, *value.split()])
        elif value.lower() in TRUTH:
            switched = result.options(where, [flag])
            table |= {name: is_on == TRUTH[value.lower()] for name, is_on in switched.items()}
        else:
            result.leave_out(where, f"{key} is a switch, and {value!r} is neither on nor off.")
    return table | result.options(where, switches)
