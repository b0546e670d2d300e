"""Write the typed options from the pinned binary's facts and the table of types."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import typer

from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import VENDOR_BUILD, load_pin
from llamasup.binary.probe import read_flags
from llamasup.cli.common import reporting
from llamasup.errors import InputError
from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.removed import REMOVALS
from llamasup.options.roles import PRINT_AND_EXIT, refusal

OPTIONS_MODULE = VENDOR_BUILD.parent / "llamasup" / "options" / "generated.py"
CHANGES_PAGE = VENDOR_BUILD.parent / "docs" / "upstream-changes.md"
MODULE_HEAD = '''"""Every option of the pinned llama-server.

Written by scripts/generate_options.py from vendor-build/option-types.toml. Do not edit.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import BaseModel, SecretStr

from llamasup.options import values
from llamasup.options.flags import Flag
from llamasup.options.values import Choice
'''

Types = dict[str, tuple[str, str]]  # by spelling: the field's type, and what a caller may pass


def generated_files(flags: Flags) -> dict[Path, str]:
    """Raises InputError for every option that has no type."""
    return {OPTIONS_MODULE: _module(flags), CHANGES_PAGE: _changes_page()}


def _module(flags: Flags) -> str:
    table = tomllib.loads((VENDOR_BUILD / "option-types.toml").read_text(encoding="utf-8"))
    enums, types = _enums(table.pop("enums"), flags)
    for name, entry in table.items():
        types |= {f"--{key}": (f"values.{name}", entry["accepts"]) for key in entry["options"]}

    fields, inputs, facts, untyped = [], [], [], []
    for field, flag in _fields(flags, types).items():
        typed = next((types[name] for name in flag.names if name in types), None)
        if flag.arity and typed is None:
            untyped.append(f"{long_name(flag.names)} {flag.hint} has no type in option-types.toml.")
        stored, accepted = typed or ("values.Switch", "bool")
        note = " (refused)" if refusal(long_name(flag.names)) else ""
        fields += [f"{field}: {stored} | None = None", f'"""{", ".join(flag.spellings)}{note}"""']
        inputs += [f"{field}: {accepted} | None"]
        twin = f", negations={flag.negations}" if flag.negations else ""
        variable = f", variable={flag.variable!r}" if flag.variable else ""
        facts += [f'"{field}": Flag({flag.names}, {flag.arity}{twin}{variable}),']
    if untyped:
        raise InputError(*untyped)

    parts = [
        MODULE_HEAD,
        *enums,
        _block("class Fields(BaseModel, frozen=True, defer_build=True):", fields),
        _block("class Inputs(TypedDict, total=False):", inputs),
        _block("PINNED: dict[str, Flag] = {", facts) + "}",
    ]
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(OPTIONS_MODULE)]
    return subprocess.check_output(formatter, input="\n".join(parts), text=True)


def _fields(flags: Flags, types: Types) -> dict[str, Flag]:
    fields = {}
    for flag in flags.live:
        if long_name(flag.names) in PRINT_AND_EXIT:
            continue
        spelling = next((name for name in flag.names if name in types), long_name(flag.names))
        fields[re.sub(r"\W", "_", spelling.removeprefix("--"))] = flag
    return fields


def _enums(table: dict[str, Any], flags: Flags) -> tuple[list[str], Types]:
    classes = []
    types: Types = {}
    for name, entry in table.items():
        spellings = [f"--{key}" for key in entry["options"] if f"--{key}" in flags]
        if not spellings:
            continue  # Upstream has dropped every option of this type.
        listed = flags.by_spelling[spellings[0]].listed_choices
        choices = list(dict.fromkeys([*listed, *entry.get("unlisted", [])]))
        members = [f"{re.sub('[-+]', '_', choice).upper()} = {choice!r}" for choice in choices]
        classes.append(_block(f"class {name}(Choice):", members))
        if "list" in entry:
            pair = (f"values.{entry['list']}[{name}]", "Sequence[str]")
        else:
            pair = (name, f"{name} | Literal{choices}" + (" | bool" if "on" in choices else ""))
        types |= {f"--{key}": pair for key in entry["options"]}
    return classes, types


def _block(head: str, lines: list[str]) -> str:
    return "\n    ".join([head, *lines]) + "\n"


def _changes_page() -> str:
    """The page, with the rows of its first table taken from the data behind the error messages."""
    rows = ""
    for removal in REMOVALS:
        names = ", ".join(f"`{name}`" for name in removal.names)
        advice = re.sub(r"--[\w-]+", r"`\g<0>`", removal.advice)
        rows += f"| {names} | {removal.by} | {advice} |\n"
    page = CHANGES_PAGE.read_text(encoding="utf-8")
    return re.sub(r"(?<=---\|\n)(\|.*\n)*", lambda _: rows, page, count=1)


def main() -> None:
    """Write llamasup/options/generated.py and the table in docs/upstream-changes.md."""
    with reporting() as console:
        flags = read_flags(build(load_pin(), BuildRequest(), console))
        for path, text in generated_files(flags).items():
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
