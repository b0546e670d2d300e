"""llama-server's preset file (--models-preset), as its common/preset.cpp reads it."""

import re
from pathlib import Path

from llamasup.errors import InputError
from llamasup.integrations.importers.arguments import read_arguments
from llamasup.integrations.importers.pairs import ON, as_arguments, note_a_surprise
from llamasup.integrations.importers.result import Imported, Note, Table

Pairs = dict[str, str]

_SECTION = re.compile(r"\[\s*([^\]]+?)\s*\]\s*(?:[;#].*)?")
_PAIR = re.compile(r"([A-Za-z_][\w.-]*)\s*=(.*)")
_QUOTED = re.compile(r"""(?:"((?:\\.|[^"\\])*)"|'([^']*)')\s*(?:[;#].*)?""")
_SHARED, _UNNAMED = "*", "default"
_FOR_THE_ROUTER = ("stop-timeout", "dedup-cache-models")
_NAME_A_MODEL = {"model", "hf-repo", "model-url"}
_DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")


def import_presets(file: Path, text: str) -> Imported:
    result = Imported(file.absolute().parent)
    sections = _parse(result, file, text)
    shared = sections.pop(_SHARED, {})
    if not sections[_UNNAMED]:
        del sections[_UNNAMED]
    # Its faults are noted for each model that inherits them.
    result.defaults = _table(Imported(result.folder, result.servers), _SHARED, shared)
    aliases = {}
    for name, pairs in sections.items():
        table = _table(result, name, shared, pairs)
        if not _NAME_A_MODEL & table.keys():
            table = _found_by_name(result.folder, name) | table
        if _NAME_A_MODEL & table.keys():
            aliases[name] = [_served_name(name), *table.pop("alias", ())]
            result.models[name] = table
        else:
            advice = "If --models-dir supplied it, import a copy of this file from that folder."
            result.leave_out(name, f"the whole model, as it names no file or repository. {advice}")
    for name, some in aliases.items():
        result.add_aliases(name, some)
    return result


def is_a_preset_file(text: str) -> bool:
    return any(_SECTION.fullmatch(line.strip()) for line in text.splitlines())


def _parse(result: Imported, file: Path, text: str) -> dict[str, Pairs]:
    """Not configparser: here a comment needs no space before it, and keys may precede sections."""
    sections: dict[str, Pairs] = {_UNNAMED: {}}
    name = _UNNAMED
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), start=1):
        if section := _SECTION.fullmatch(line):
            name = section[1]
            if sections.get(name):
                result.leave_out(name, "its first section, which a later one replaces.")
            sections[name] = {}
        elif pair := _PAIR.fullmatch(line):
            if pair[1] in sections[name]:
                result.leave_out(name, f"its first {pair[1]}, which a later one replaces.")
            if pair[1] != "version":
                sections[name][pair[1]] = _value(result, name, pair[1], pair[2].strip())
        elif line and line[0] not in ";#":
            raise InputError(
                f"{file}:{number}: This is no [section], key = value or comment. Mend it."
            )
    return sections


def _value(result: Imported, where: str, key: str, text: str) -> str:
    """llama-server would keep quotes around a value, which no one who writes them wants."""
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2] if quoted[1] is None else quoted[1].replace('\\"', '"')
    value, *comment = re.split("[;#]", text, maxsplit=1)
    if value[-1:].strip() and comment and comment[0][:1].strip():
        cut = f"llama-server ends {key} at its first {text[len(value)]}, so that was written."
        result.note(Note.CHANGED, where, cut)
    return value.strip()


def _table(result: Imported, where: str, *sections: Pairs) -> Table:
    # llama-server goes through a section in alphabetical order, which decides between spellings.
    pairs = [pair for section in sections for pair in sorted(section.items())]
    options, table = [], {}
    for key, value in pairs:
        if key == "load-on-startup":
            table["preload"] = value in ON
            note_a_surprise(result, where, key, value, value in ON)
        elif key in _FOR_THE_ROUTER:
            result.leave_out(where, f"{key} has no counterpart.")
        else:
            options.append((key, value))
    flags = result.servers.flags(None, {})
    return read_arguments(result, where, as_arguments(result, where, options, flags), flags) | table


def _found_by_name(folder: Path, name: str) -> Table:
    """The router looks a section's name up in its --models-dir, and then among its downloads."""
    if re.fullmatch(r"[\w.-]+/[\w.:-]+", name):
        return {"model": f"hf:{name}"}
    table = {}
    for path in sorted(folder.iterdir()):
        if path.name == f"{name}.gguf":
            table["model"] = str(path)
        # In reverse, so that a model's first shard comes last and stays.
        for file in sorted(path.glob("*.gguf"), reverse=True) if path.name == name else ():
            is_draft = file.name.startswith(_DRAFT_PREFIXES)
            key = "mmproj" if "mmproj" in file.name else "spec-draft-model" if is_draft else "model"
            table[key] = str(file)
    return table


def _served_name(name: str) -> str:
    """The router shortens a tag and writes it in capitals, so that is what its clients ask for."""
    repository, colon, tag = name.rpartition(":")
    return repository + colon + re.sub(r".*[-.](?=\w+$)", "", tag).upper() if colon else name
