"""Deciding which llama-server to run, and learning what it can do."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary import probe
from llamasup.binary.backend import Backend
from llamasup.binary.build import BINARY_NAME, BuildRequest, build, default_build, make_default
from llamasup.binary.manifest import Manifest, read_manifest
from llamasup.binary.pin import load_pin
from llamasup.errors import InputError
from llamasup.events import Listener, Notice
from llamasup.options.flags import Flags


@dataclass(frozen=True)
class Binary:
    """A llama-server, as it describes itself. Only our own builds have a manifest."""

    path: Path
    flags: Flags
    devices: probe.Devices
    manifest: Manifest | None

    @property
    def is_gpu_build(self) -> bool:
        if self.manifest:
            return self.manifest.backend is not Backend.CPU
        return self.devices.gpu_backend

    @property
    def variables(self) -> list[str]:
        return [flag.variable for flag in self.flags if flag.variable]


def describe(path: Path) -> Binary:
    return Binary(path, probe.read_flags(path), probe.read_devices(path), read_manifest(path))


def find_server(named: Path | None, listener: Listener) -> Path | None:
    """The binary that is named, else the pinned build, else the one on PATH."""
    if choice := named or os.environ.get("LLAMASUP_SERVER"):
        path = Path(choice).expanduser()
        found = shutil.which(path.absolute()) or shutil.which(path)
        if found is None:
            raise InputError(
                f"{'--server' if named else 'LLAMASUP_SERVER'} names {path}, which is not an "
                "executable file. Give the path of a llama-server, or leave it out."
            )
        return Path(found).absolute()
    if pinned := default_build(load_pin()):
        return pinned
    if found := shutil.which(BINARY_NAME):
        listener(Notice(f"Using {found} from PATH; `llamasup build` makes the pinned server"))
        return Path(found).absolute()
    return None


def build_server(listener: Listener) -> Path:
    listener(Notice("No llama-server was found, so the pinned one is built now, once"))
    binary = build(load_pin(), BuildRequest(), listener)
    make_default(binary)
    return binary
