"""The values of llama-swap's config: YAML as its Go parser reads it, and macros."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from llamasup.errors import InputError
from llamasup.integrations.importers.result import Table

MAX_CHARACTERS = 1 << 20  # Macros may hold macros, and so double with each.
_MACRO = re.compile(r"\$\{((?:env\.)?[\w-]+)\}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_TRUE = ("true", "yes", "on", "y")


class _Unquoted(str):
    """Only a scalar that was written without quotes can be a number or a switch."""


class _Loader(yaml.SafeLoader):
    """This keeps scalars as text, so that a model named 3.10 or `no` keeps its name."""

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return _Unquoted(node.value) if node.style is None else str(node.value)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, as llama-swap does. PyYAML would drop the first in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


for _tag in ("str", "bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def parse(file: Path, text: str) -> Table:
    try:
        return mapping(yaml.load(text, _Loader))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not YAML: {error}\nCorrect it, and import it again.") from None


def expanded(value: object, macros: Mapping[str, Any]) -> str:
    """Fill macros and variables in, or raise ValueError with the reason."""

    def replacement(use: re.Match[str]) -> str:
        name = use[1]
        found = os.environ.get(name[4:]) if name.startswith("env.") else macros.get(name)
        if found is None:
            raise ValueError(f"${{{name}}} is not set")
        return str(found)

    text = "" if value is None else str(value)
    for _ in range(len(macros) + 2):
        text, count = _MACRO.subn(replacement, text)
        if not count:
            return text
        if len(text) > MAX_CHARACTERS:
            break
    raise ValueError("its macros never end")


def typed(value: object, macros: Mapping[str, Any]) -> Any:
    """Fill macros in, and give numbers and switches their types."""
    if isinstance(value, dict):
        return {expanded(key, macros): typed(one, macros) for key, one in value.items()}
    if isinstance(value, list):
        return [typed(one, macros) for one in value]
    if value is None:
        return None
    if (use := _MACRO.fullmatch(str(value))) and use[1] in macros:
        # A macro that is the whole value keeps its own type, and may be a table.
        return typed(macros[use[1]], {name: one for name, one in macros.items() if name != use[1]})
    text = expanded(value, macros)
    if isinstance(value, _Unquoted) and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if isinstance(value, _Unquoted) and _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return text


def switch(table: Table, key: str, *, default: bool) -> bool:
    return default if table.get(key) is None else str(table[key]).lower() in _TRUE


def mapping(value: object) -> Table:
    return {str(key): one for key, one in value.items()} if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
