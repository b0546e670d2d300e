"""Deciding which llama-server to run."""

import os
import shutil
from pathlib import Path

from llamasup.binary.build import BINARY_NAME, BuildRequest, build, default_build, make_default
from llamasup.binary.pin import load_pin
from llamasup.errors import InputError
from llamasup.events import Listener, Notice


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
