"""Deciding which llama-server to run, and learning what it can do."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from llamasup.binary import probe
from llamasup.binary.backend import Backend
from llamasup.binary.build import (
    BINARY_NAME,
    BuildRequest,
    build,
    default_build,
    earlier_build,
    make_default,
)
from llamasup.binary.capabilities import Capability, capabilities_of
from llamasup.binary.manifest import Manifest, intact_manifest
from llamasup.binary.pin import load_pin
from llamasup.errors import Fault, InputError
from llamasup.events import Listener, Notice
from llamasup.options.flags import Flags


class Origin(StrEnum):
    OPTION = "named by --server"
    VARIABLE = "named by LLAMASUP_SERVER"
    BUILD = "the last one that `llamasup build` made"
    EARLIER = "built by an earlier llamasup, with other patches"
    PATH = "found on PATH, as the pin is not built"


@dataclass(frozen=True)
class Binary:
    """A llama-server, as it describes itself. Only our own, unchanged builds have a manifest."""

    path: Path
    flags: Flags
    devices: probe.Devices
    manifest: Manifest | None
    capabilities: Capability

    @property
    def is_gpu_build(self) -> bool:
        if self.manifest:
            return self.manifest.backend is not Backend.CPU
        return self.devices.gpu_backend

    def has_patch(self, word: str) -> bool:
        return self.manifest is not None and any(word in name for name in self.manifest.patches)

    @property
    def variables(self) -> list[str]:
        return [flag.variable for flag in self.flags if flag.variable]


def describe(path: Path, variables: Mapping[str, str] | None = None) -> Binary:
    """`variables` are added to its environment, where they may choose its GPUs or libraries."""
    flags, devices = probe.read_flags(path, variables), probe.read_devices(path, variables)
    manifest = intact_manifest(path)
    return Binary(path, flags, devices, manifest, capabilities_of(manifest))


def find_server(named: Path | None) -> tuple[Path, Origin] | None:
    """The binary that is named, else the pinned build, else an earlier one, else that on PATH."""
    if choice := named or os.environ.get("LLAMASUP_SERVER"):
        origin = Origin.OPTION if named else Origin.VARIABLE
        return executable(Path(choice), origin), origin
    if pinned := default_build(load_pin()):
        return pinned, Origin.BUILD
    if earlier := earlier_build(load_pin()):
        return earlier, Origin.EARLIER
    if found := shutil.which(BINARY_NAME):
        return Path(found).absolute(), Origin.PATH
    return None


def executable(name: Path, origin: str) -> Path:
    path = Path(os.path.expanduser(name))
    found = shutil.which(path.absolute()) or shutil.which(path)
    if found is None:
        text = f"{path}, {origin}, is not an executable file. Name a llama-server."
        raise InputError(Fault(text, "server"))
    return Path(found).absolute()


def obtain_server(named: Path | None, listener: Listener) -> Path:
    """As `find_server`, but where there is none, the pin is built."""
    if found := find_server(named):
        path, origin = found
        if origin is Origin.PATH:
            listener(Notice(f"Using {path} from PATH; `llamasup build` makes the pinned server"))
        elif origin is Origin.EARLIER:
            listener(Notice(f"Using an earlier build, {path}; `llamasup build` makes the new one"))
        return path
    listener(Notice("No llama-server was found, so the pinned one is built now, once"))
    binary = build(load_pin(), BuildRequest(), listener)
    make_default(binary, listener)
    return binary
