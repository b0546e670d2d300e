"""The command line of `serve`: a config or a folder, and options that win over the config's."""

from collections.abc import Sequence
from pathlib import Path

from llamasup.errors import InputError
from llamasup.events import Listener
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED
from llamasup.options.model import flag_name, given
from llamasup.options.words import NO_MODEL, parse_words
from llamasup.spec.config.config import FILE_NAME, read_config
from llamasup.spec.config.tables import Values
from llamasup.spec.fleet import FleetSpec, plan_fleet

_OF_ONE_MODEL = ("alias", "hf_repo", "hf_file", "model_url")


def names_a_config(words: Sequence[str]) -> bool:
    named = parse_words(words, Flags(PINNED.values())).options.model
    return isinstance(named, Path) and (named.suffix.lower() == ".toml" or named.is_dir())


def plan_serve_command(words: Sequence[str], listener: Listener) -> FleetSpec:
    line = parse_words(words, Flags(PINNED.values()))
    options = given(line.options)
    source = options.pop("model", Path(FILE_NAME))
    faults = [fault for fault in line.faults if fault != NO_MODEL]
    faults += (
        f"{flag_name(name)} is for one model. Write it in {FILE_NAME}, or use `llamasup run`."
        for name in _OF_ONE_MODEL
        if name in options
    )
    if isinstance(source, str):
        faults.append(f"{source} is one model. Use `llamasup run`, or list it in {FILE_NAME}.")
    if faults:
        raise InputError(*faults)
    return plan_fleet(read_config(source, Values(options, line.own)), listener)
