"""From another program's file to the text of ours."""

import os
import re
from pathlib import Path

import tomlkit

from llamasup.binary.locate import find_server
from llamasup.binary.probe import read_flags
from llamasup.errors import InputError
from llamasup.integrations.importers.llama_swap import import_llama_swap
from llamasup.integrations.importers.presets import import_presets, is_a_preset_file
from llamasup.options.flags import long_name
from llamasup.spec.config.config import VERSION
from llamasup.spec.files import read_text


def convert(file: Path) -> tuple[str, list[str]]:
    """The config, and what it lacks of that file. The config lists that too."""
    text = read_text(file)
    if file.suffix.lower() not in (".yaml", ".yml") and is_a_preset_file(text):
        result = import_presets(file, text, _variables() if "LLAMA_" in text else {})
    else:
        result = import_llama_swap(file, text)
    if not result.models:
        raise InputError(f"No model of {file} could be carried over.", *result.left_out)
    document = tomlkit.document()
    for line in ["Not carried over:", *result.left_out] if result.left_out else []:
        document.add(tomlkit.comment("".join(filter(str.isprintable, " ".join(line.split())))))
    document.update({"version": VERSION, **result.top})
    if result.defaults:
        document["defaults"] = result.defaults
    document["models"] = result.models
    if presets := {
        name: one for name, one in result.presets.items() if one["model"] in result.models
    }:
        document["presets"] = presets
    return tomlkit.dumps(document), result.left_out


def write_new(path: Path, text: str) -> None:
    mode = 0o600 if re.search(r"^(api-key|hf-token) =", text, re.MULTILINE) else 0o666
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(text.encode())
    except OSError as error:
        raise InputError(f"{path} was not written: {error.strerror}. Choose another -o.") from error


def _variables() -> dict[str, str]:
    """Only a binary's help tells which option each of its variables sets."""
    found = find_server(None)
    flags = read_flags(found[0]) if found else ()
    return {flag.variable: long_name(flag.names) for flag in flags if flag.variable}
