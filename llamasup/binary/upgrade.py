"""Building again, as the user last did, after an upgrade has changed the pin or its patches."""

import dataclasses
import shlex
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.backend import Backend
from llamasup.binary.build import (
    BINARY_NAME,
    BuildRequest,
    build,
    default_build,
    last_default,
    make_default,
)
from llamasup.binary.cuda import toolkit_folders
from llamasup.binary.manifest import FILE_NAME, read_manifest
from llamasup.binary.pin import Pin
from llamasup.binary.recipe import extra_variables
from llamasup.binary.wheel import wheel_server
from llamasup.errors import BuildError, InputError
from llamasup.events import Listener, Notice


@dataclass(frozen=True)
class OutdatedBuild:
    """The user's last build. It is never run, and only says how to make its successor."""

    link: Path
    pin: Pin  # the one to build now

    @property
    def binary(self) -> Path:
        return (self.link / BINARY_NAME).resolve()

    @property
    def way_out(self) -> str:
        """Say how a wheel's user does without a build."""
        return f" To use the wheel's server instead, delete {self.link}" if wheel_server() else ""

    def request(self) -> BuildRequest:
        if not (manifest := read_manifest(self.binary)):
            raise BuildError(
                f"Your llama-server has to be built again, but {self.link / FILE_NAME} cannot be "
                "read, so its backend is unknown. Run `llamasup build --backend BACKEND`, with "
                f"your -D variables.{self.way_out}"
            )
        backend = manifest.backend
        return BuildRequest(
            backend,
            cmake=extra_variables(self.pin, backend, manifest.cmake),
            cuda_toolkit=toolkit_folders(manifest.library_folders)
            if backend is Backend.CUDA
            else (),
        )


def outdated_build(pin: Pin) -> OutdatedBuild | None:
    """Return the user's last build, if it is of another pin or other patches."""
    link = None if default_build(pin) else last_default(pin)
    return OutdatedBuild(link, pin) if link and link.parent != pin.folder else None


def build_default(pin: Pin, asked: BuildRequest, listener: Listener) -> Path:
    """Build the server that `run` uses. After an upgrade, `auto` repeats the user's last build."""
    outdated = outdated_build(pin) if asked.backend is Backend.AUTO else None
    binary = _build_again(outdated, asked, listener) if outdated else build(pin, asked, listener)
    make_default(binary, listener)
    return binary


def command_for(request: BuildRequest) -> str:
    words = ["llamasup", "build", "--backend", request.backend]
    words += (word for folder in request.cuda_toolkit for word in ("--cuda-toolkit", str(folder)))
    words += (f"-D{name}={value}" for name, value in request.cmake.items())
    return shlex.join(words)


def _build_again(outdated: OutdatedBuild, asked: BuildRequest, listener: Listener) -> Path:
    last = outdated.request()
    request = dataclasses.replace(
        asked,
        backend=last.backend,
        cmake=last.cmake | asked.cmake,
        cuda_toolkit=asked.cuda_toolkit or last.cuda_toolkit,
    )
    command = command_for(request)
    text = f"This llamasup needs a new llama-server, which is built like your last: `{command}`."
    listener(Notice(text + outdated.way_out))
    try:
        return build(outdated.pin, request, listener)
    except (BuildError, InputError) as error:
        raise BuildError(
            f"{error}\nThis llamasup cannot use your last build, and the new one failed, so there "
            f"is no server to run. Mend the cause, then run `{command}`, changed as need be."
            f"{outdated.way_out}"
        ) from error
