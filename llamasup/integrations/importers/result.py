"""The config that an import builds up, and what it had to leave out."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from llamasup.options import roles
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED
from llamasup.options.model import flag_name, given
from llamasup.options.readers import LogitBias, ScaledFile
from llamasup.options.words import NO_MODEL, parse_words
from llamasup.spec.config.policy import READERS

Table = dict[str, Any]
_PLUMBING = ("host", "port")  # These only connect the other program to its workers.
_LOAD_MODES = {
    frozenset({"--no-mmap"}): "none",
    frozenset({"--mlock"}): "mmap+mlock",
    frozenset({"--no-mmap", "--mlock"}): "mlock",
}


@dataclass
class Imported:
    folder: Path  # where the other program's relative paths are taken to start
    top: Table = field(default_factory=dict)
    defaults: Table = field(default_factory=dict)
    models: dict[str, Table] = field(default_factory=dict)
    presets: dict[str, Table] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def leave_out(self, where: str, what: str) -> None:
        self.left_out.append(f"{where}: {what}" if where else what)

    def options(self, where: str, argv: Sequence[str]) -> Table:
        """Convert llama-server's options to the keys of a model's table."""
        line = parse_words(_modernized(argv), Flags(PINNED.values()))
        for fault in line.faults:
            if fault is not NO_MODEL:
                self.leave_out(where, fault)
        table = {}
        for name, value in given(line.options).items():
            if name in roles.PROXY | roles.LOG:
                if name not in _PLUMBING:
                    advice = "is for the whole server here. Set it at the top if you want it."
                    self.leave_out(where, f"{flag_name(name)} {advice}")
            else:
                key = "aliases" if name == "alias" else flag_name(name).lstrip("-")
                table[key] = self._plain(value)
        return table

    def set_policy(self, where: str, table: Table, key: str, value: object) -> None:
        try:
            READERS[key.replace("-", "_")](value)
        except ValueError as error:
            self.leave_out(where, f"{key} {error}")
        else:
            table[key] = value

    def add_model(self, name: str, table: Table) -> None:
        if {"model", "hf-repo", "model-url"} & {*table, *self.defaults}:
            self.models[name] = table
        else:
            self.leave_out(name, "the whole model, as it names no file or repository.")

    def _plain(self, value: object) -> object:
        match value:
            case Path():
                return str(self.folder / value)
            case enum.Enum():
                return value.value
            case SecretStr():
                return value.get_secret_value()
            case ScaledFile(path, scale):
                return f"{self.folder / path}:{scale}"
            case LogitBias(token, bias):
                return f"{token}{bias:+}"
            case tuple():
                return [self._plain(item) for item in value]
        return value


def _modernized(argv: Sequence[str]) -> list[str]:
    """Rewrite options that llama-server has since removed or changed."""
    old = frozenset(argv) & {"--no-mmap", "--mlock"}
    modern = ["--load-mode", _LOAD_MODES[old]] if old else []
    for word, following in zip(argv, [*argv[1:], "-"], strict=False):
        is_bare = word in ("-fa", "--flash-attn") and following.startswith("-")
        modern += [] if word in old else [word, "on"] if is_bare else [word]
    return modern
