"""llama-swap's config.yaml."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from llamasup.errors import InputError
from llamasup.integrations.importers.filters import read_filters
from llamasup.integrations.importers.result import Imported, Table

MAX_COMMAND_CHARACTERS = 1 << 20  # macros may hold macros, and so double with each
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
# They are about ports and checks between llama-swap and its servers, of which we have none.
_PLUMBING = {"startPort", "healthCheckTimeout", "proxy", "checkEndpoint"}
_READ = {"models", "macros", "apiKeys", "globalTTL", "hooks", "groups"}
_READ_OF_A_MODEL = {"cmd", "macros", "aliases", "ttl", "env", "filters"}


def import_llama_swap(file: Path, text: str) -> Imported:
    config = _parse(file, text)
    result = Imported(file.absolute().parent)
    macros = _mapping(config.get("macros"))
    for name, model in config["models"].items():
        own = macros | _mapping(_mapping(model).get("macros")) | {"MODEL_ID": name, "PORT": 0}
        try:
            _read_model(result, str(name), _mapping(model), own)
        except ValueError as error:
            result.leave_out(name, f"the whole model, as {error}.")
    if (ttl := config.get("globalTTL", "0")) != "0":
        result.set_policy("globalTTL", result.defaults, "idle-unload", ttl)
    if keys := _list(config.get("apiKeys")):
        try:
            result.top["api-key"] = [_expanded(str(key), macros) for key in keys]
        except ValueError as error:  # without them, the server would be open
            raise InputError(f"{file}: apiKeys cannot be read, as {error}. Set it.") from None
    _read_preloads(result, _mapping(config.get("hooks")))
    _read_groups(result, config)
    for key in config:
        if key not in _READ | _PLUMBING:
            result.leave_out("", f"{key} has no counterpart.")
    return result


def _parse(file: Path, text: str) -> dict[str, Any]:
    try:
        config = yaml.load(text, yaml.BaseLoader)  # all text, so that a name such as 3.10 stays
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not YAML: {error}\nCorrect it, and import it again.") from None
    if not _mapping(_mapping(config).get("models")):
        raise InputError(f"{file} has no models. Name a llama-swap config, or a preset INI file.")
    return _mapping(config)


def _read_model(result: Imported, name: str, model: Table, macros: Table) -> None:
    lines = _expanded(str(model.get("cmd") or ""), macros).splitlines()
    command = " ".join(
        line.rstrip().removesuffix("\\") for line in lines if line.strip()[:1] != "#"
    )
    program, *argv = shlex.split(command) or [""]
    if not re.search(r"llama-server|(^|/)server$", program):
        raise ValueError(f"its cmd runs {program or 'nothing'}, and not llama-server")
    table = result.options(name, argv)
    if "/" in program:
        table["server"] = str(result.folder / os.path.expanduser(program))
    aliases = [
        one.get("id") if isinstance(one, dict) else one for one in _list(model.get("aliases"))
    ]
    if aliases := [one for one in (*table.pop("aliases", ()), *aliases) if one != name]:
        result.set_policy(name, table, "aliases", aliases)
    if model.get("ttl") not in (None, "", "-1"):
        result.set_policy(name, table, "idle-unload", model["ttl"])
    variables: Table = {}
    for entry in _list(model.get("env")):
        variable, _, value = _expanded(str(entry), macros).partition("=")
        checked: Table = {}
        result.set_policy(name, checked, "env", {variable: value})
        variables |= checked.get("env", {})
    read_filters(
        result, name, table, _mapping(model.get("filters")), lambda one: _typed(one, macros)
    )
    result.add_model(name, table | ({"env": variables} if variables else {}))
    for key in model:
        if key not in _READ_OF_A_MODEL | _PLUMBING:
            result.leave_out(name, f"{key} has no counterpart.")


def _read_preloads(result: Imported, hooks: Table) -> None:
    for name in _list(_mapping(hooks.get("on_startup")).get("preload")):
        tables = (
            one for own, one in result.models.items() if name in (own, *one.get("aliases", ()))
        )
        if table := next(tables, None):
            table["preload"] = True
        else:
            result.leave_out("hooks", f"the preload of {name}, which is no model here.")


def _read_groups(result: Imported, config: Table) -> None:
    groups = _mapping(config.get("groups"))
    if not groups and "matrix" not in config:
        # llama-swap then loads one at a time, but we refuse preloads that cannot all stay.
        result.top["max-loaded"] = max(1, sum("preload" in one for one in result.models.values()))
    for name, group in groups.items():
        advice = "Memory decides what is loaded together; see max-loaded, memory and pinned."
        result.leave_out(f"group {name}", f"its rules for swapping. {advice}")
        is_kept = _mapping(group).get("persistent") == "true" and group.get("swap") == "false"
        for member in _list(group.get("members")) if is_kept else ():
            if member in result.models:
                result.models[member].pop("idle-unload", None)
                result.models[member]["pinned"] = True


def _expanded(text: str, macros: Mapping[str, Any]) -> str:
    def value(use: re.Match[str]) -> str:
        name = use[1]
        found = os.environ.get(name[4:]) if name.startswith("env.") else macros.get(name)
        if found is None:
            raise ValueError(f"${{{name}}} is not set")
        return str(found)

    for _ in range(len(macros) + 2):
        text, count = _MACRO.subn(value, text)
        if not count:
            return text
        if len(text) > MAX_COMMAND_CHARACTERS:
            break
    raise ValueError("its macros never end")


def _typed(value: object, macros: Mapping[str, Any]) -> Any:
    """Fill macros in, and read each text that JSON would take for a number or a switch as that."""
    if isinstance(value, dict):
        return {_expanded(key, macros): _typed(one, macros) for key, one in _mapping(value).items()}
    if isinstance(value, list):
        return [_typed(one, macros) for one in value]
    text = _expanded(str(value), macros)
    return json.loads(text) if _SCALAR.fullmatch(text) else text


def _mapping(value: object) -> Table:
    """With YAML's merge key applied, which a loader of plain text leaves alone."""
    table = dict(value) if isinstance(value, dict) else {}
    for base in _list(table.pop("<<", None)):
        table = _mapping(base) | table
    return table


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
