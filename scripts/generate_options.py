"""Write llamasup/options/generated.py from the pinned binary's facts and the table of types."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import VENDOR_BUILD, load_pin
from llamasup.binary.probe import read_flags
from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.roles import PRINT_AND_EXIT, refusal

TARGET = VENDOR_BUILD.parent / "llamasup" / "options" / "generated.py"
HEADER = '''"""Every option of the pinned llama-server.

Written by scripts/generate_options.py from vendor-build/option-types.toml. Do not edit.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import BaseModel, SecretStr

from llamasup.options import values
from llamasup.options.flags import Flag
from llamasup.options.readers import Choice
'''

Types = dict[str, tuple[str, str]]  # by spelling: the field's type, and what a caller may pass


def generate(flags: Flags) -> str:
    table = tomllib.loads((VENDOR_BUILD / "option-types.toml").read_text(encoding="utf-8"))
    enums, types = _enums(table.pop("enums"), flags)
    for name, entry in table.items():
        types |= {f"--{key}": (f"values.{name}", entry["accepts"]) for key in entry["options"]}
    if gone := [name for name in types if name not in flags or flags.by_spelling[name].removed]:
        raise SystemExit(f"option-types.toml lists options that the pin lacks: {gone}")

    fields, inputs, facts = [], [], []
    for flag in flags:
        if flag.removed or long_name(flag.names) in PRINT_AND_EXIT:
            continue
        spelling = next((name for name in flag.names if name in types), long_name(flag.names))
        if flag.arity and spelling not in types:
            raise SystemExit(f"{spelling} has no type. Give it one in option-types.toml.")
        stored, accepted = types.get(spelling, ("values.Switch", "bool"))
        field = re.sub(r"\W", "_", spelling.removeprefix("--"))
        note = " (refused)" if refusal(long_name(flag.names)) else ""
        fields += [f"{field}: {stored} | None = None", f'"""{", ".join(flag.spellings)}{note}"""']
        inputs += [f"{field}: {accepted} | None"]
        twin = f", negations={flag.negations}" if flag.negations else ""
        facts += [f'"{field}": Flag({flag.names}, {flag.arity}{twin}),']

    parts = [
        HEADER,
        *enums,
        _block("class Fields(BaseModel, frozen=True, defer_build=True):", fields),
        _block("class Inputs(TypedDict, total=False):", inputs),
        _block("PINNED: dict[str, Flag] = {", facts) + "}",
    ]
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.check_output(formatter, input="\n".join(parts), text=True)


def _enums(table: dict[str, Any], flags: Flags) -> tuple[list[str], Types]:
    classes = []
    types: Types = {}
    for name, entry in table.items():
        choices = [*_listed(flags.by_spelling[f"--{entry['options'][0]}"])]
        choices += entry.get("unlisted", [])
        members = [f"{re.sub('[-+]', '_', choice).upper()} = {choice!r}" for choice in choices]
        classes.append(_block(f"class {name}(Choice):", members))
        if "list" in entry:
            pair = (f"values.{entry['list']}[{name}]", "Sequence[str]")
        else:
            pair = (name, f"{name} | Literal{choices}" + (" | bool" if "on" in choices else ""))
        types |= {f"--{key}": pair for key in entry["options"]}
    return classes, types


def _listed(flag: Flag) -> tuple[str, ...]:
    return flag.choices or tuple(re.findall(r"^- ([\w+-]+):", flag.description, re.MULTILINE))


def _block(head: str, lines: list[str]) -> str:
    return "\n    ".join([head, *lines]) + "\n"


if __name__ == "__main__":
    binary: Path = build(load_pin(), BuildRequest(), lambda event: print(event, file=sys.stderr))
    TARGET.write_text(generate(read_flags(binary)), encoding="utf-8")
