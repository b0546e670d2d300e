"""llama-swap's config.yaml, as its internal/config reads it."""

import os
import re
import shutil
from pathlib import Path, PureWindowsPath

from llamasup.binary.environment import sets_an_option
from llamasup.errors import InputError, ServerError
from llamasup.integrations.importers.arguments import read_arguments
from llamasup.integrations.importers.filters import read_filters
from llamasup.integrations.importers.groups import read_groups
from llamasup.integrations.importers.pairs import as_arguments
from llamasup.integrations.importers.result import Imported, Table
from llamasup.integrations.importers.swap_command import split_command
from llamasup.integrations.importers.swap_yaml import expanded, mapping, parse, sequence, typed

# They are about ports and checks between llama-swap and its servers, of which we have none.
_PLUMBING = {"startPort", "healthCheckTimeout", "proxy", "checkEndpoint"}
_READ = {"models", "macros", "apiKeys", "globalTTL", "hooks", "groups", "matrix", "routing"}
_READ_OF_A_MODEL = {"cmd", "macros", "aliases", "ttl", "env", "filters"}


def import_llama_swap(file: Path, text: str) -> Imported:
    config = parse(file, text)
    if not (models := mapping(config.get("models"))):
        raise InputError(f"{file} has no models. Name a llama-swap config, or a preset INI file.")
    result = Imported(file.absolute().parent)
    macros = mapping(config.get("macros"))
    _read_keys(result, file, sequence(config.get("apiKeys")), macros)
    try:
        _set_ttl(result, "globalTTL", result.defaults, expanded(config.get("globalTTL"), macros))
    except ValueError as error:
        result.leave_out("globalTTL", f"its value, as {error}.")
    aliases = {}
    for name, model in models.items():
        own = macros | mapping(mapping(model).get("macros")) | {"MODEL_ID": name, "PORT": "0"}
        try:
            aliases[name] = _read_aliases(mapping(model), own)
            result.models[name] = _read_model(result, name, mapping(model), own)
        except (ValueError, RecursionError) as error:
            result.leave_out(name, f"the whole model, as {error}.")
    # llama-swap routes by `aliases` alone, so those come before the names from --alias.
    for name in result.models:
        result.add_aliases(name, aliases[name])
    for name, table in result.models.items():
        result.add_aliases(name, table.pop("alias", []))
    _read_hooks(result, mapping(config.get("hooks")))
    read_groups(result, config)
    for key in config:
        if key not in _READ | _PLUMBING:
            result.leave_out(key, "no counterpart.")
    return result


def _read_keys(result: Imported, file: Path, keys: list[object], macros: Table) -> None:
    for key in keys:
        try:
            value = expanded(key, macros)
        except ValueError as error:
            result.leave_out("apiKeys", f"a key, as {error}.")
        else:
            result.top.setdefault("api-key", []).append(value)
    if keys and "api-key" not in result.top:
        text = f"{file}: None of its apiKeys can be read, so the server would be open."
        raise InputError(f"{text} Set their variables.", *result.notes())


def _read_aliases(model: Table, macros: Table) -> list[str]:
    written = sequence(model.get("aliases"))
    return [expanded(one.get("id") if isinstance(one, dict) else one, macros) for one in written]


def _read_model(result: Imported, name: str, model: Table, macros: Table) -> Table:
    words = split_command(model.get("cmd"), macros)
    assignments = [expanded(entry, macros) for entry in sequence(model.get("env"))]
    if words[:1] in (["env"], ["/usr/bin/env"]):
        del words[0]
        while words and re.match(r"\w+=", words[0]):
            assignments.append(words.pop(0))
    program, *argv = words or [""]
    if not re.search(r"llama-server|^server(\.exe)?$", PureWindowsPath(program).name):
        raise ValueError(f"its cmd runs {program or 'nothing'}, and not llama-server")
    env, options = _read_variables(result, name, assignments)
    server = _own_server(result, name, program, env)
    flags = result.servers.flags(server, env)
    argv = [*as_arguments(result, name, options, flags), *argv]
    table = result.defaults | read_arguments(result, name, argv, flags)
    if not {"model", "hf-repo", "model-url"} & table.keys():
        raise ValueError("it names no file or repository")
    table |= ({"server": str(server)} if server else {}) | ({"env": env} if env else {})
    _set_ttl(result, name, table, expanded(model.get("ttl"), macros))
    read_filters(result, name, table, mapping(model.get("filters")), lambda one: typed(one, macros))
    for key in model:
        if key not in _READ_OF_A_MODEL | _PLUMBING:
            result.leave_out(name, f"{key} has no counterpart.")
    return table


def _read_variables(
    result: Imported, name: str, assignments: list[str]
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Return the worker's variables, and apart from them those that stand for options."""
    env: dict[str, str] = {}
    options = []
    for assignment in assignments:
        variable, _, value = assignment.partition("=")
        if sets_an_option(variable):
            options.append((variable, value))
        else:
            checked: Table = {}
            result.set_policy(name, checked, "env", {variable: value})
            env |= checked.get("env", {})
    return env, options


def _own_server(result: Imported, name: str, program: str, env: dict[str, str]) -> Path | None:
    """Return the binary that a cmd names, unless ours is to take its place."""
    if program in ("llama-server", "llama-server.exe"):
        return None
    path = result.folder / os.path.expanduser(program) if "/" in program else program
    instead = "llamasup's own llama-server takes its place."
    if (found := shutil.which(path)) is None:
        result.leave_out(name, f"{program}, which is no program on this machine. {instead}")
        return None
    try:
        result.servers.binary(Path(found), env)
    except (InputError, ServerError) as error:
        result.leave_out(name, f"{program}, which cannot be used ({error}) {instead}")
        return None
    return Path(found).absolute()


def _set_ttl(result: Imported, where: str, table: Table, ttl: str) -> None:
    if ttl not in ("", "-1") and (ttl != "0" or "idle-unload" in table):
        result.set_policy(where, table, "idle-unload", int(ttl) if ttl.isdecimal() else ttl)


def _read_hooks(result: Imported, hooks: Table) -> None:
    startup = mapping(hooks.pop("on_startup", None))
    for name in sequence(startup.pop("preload", None)):
        if table := result.models.get(result.owner(str(name).strip()) or ""):
            table["preload"] = True
        else:
            result.leave_out("hooks", f"the preload of {name}, which is no model here.")
    for key in (*hooks, *(f"on_startup.{key}" for key in startup)):
        result.leave_out(f"hooks.{key}", "no counterpart.")
