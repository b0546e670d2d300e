"""The server that a platform wheel brings, and the GPU backends that its extras put beside it."""

from pathlib import Path

from llamasup.binary.backend import Backend
from llamasup.binary.build import BINARY_NAME
from llamasup.binary.manifest import damaged_file, read_manifest
from llamasup.errors import InputError

FOLDER = Path(__file__).parent.parent / "bin"  # Only a wheel from `make wheels` has it.
EXTRAS = (Backend.CUDA, Backend.VULKAN)


def wheel_server() -> Path | None:
    server = FOLDER / BINARY_NAME
    return server.resolve() if server.exists() else None


def is_from_a_wheel(server: Path) -> bool:
    return server.resolve() == wheel_server()


def extra_library(backend: Backend) -> str:
    return f"libggml-{backend}.so"


def extra_manifest(backend: Backend) -> str:
    return f"manifest-{backend}.json"


def extras_of(server: Path) -> tuple[Backend, ...]:
    """List the GPU backends that extras have installed beside a server of ours."""
    if read_manifest(server) is None:
        return ()
    folder = server.resolve().parent
    return tuple(
        backend
        for backend in EXTRAS
        if any((folder / name(backend)).exists() for name in (extra_library, extra_manifest))
    )


def check_installation(server: Path) -> None:
    """Raise if a wheel's file is damaged, or an extra does not match the server that loads it."""
    own = read_manifest(server)
    # If its CPU's library does not load, the server takes a slower one in silence.
    if own and is_from_a_wheel(server) and (file := damaged_file(server.resolve(), own)):
        fault = "has changed since it was built" if file.exists() else "is missing"
        raise InputError(f"{file} {fault}. {_reinstall('llamasup')}.")
    for backend in extras_of(server):
        theirs = read_manifest(server, extra_manifest(backend))
        if not theirs or damaged_file(server.resolve().with_name(extra_library(backend)), theirs):
            fault = "is not whole"
        elif not (own and theirs.is_of(own)):
            fault = "was built from another llama.cpp, or with other patches, than its server"
        else:
            continue
        raise InputError(
            f"The {backend} backend in {server.resolve().parent} {fault}. "
            f"{_reinstall('llamasup', f'llamasup_{backend}')}, "
            f"or run `pip uninstall llamasup-{backend}`."
        )


def _reinstall(*wheels: str) -> str:
    """This names files, because a name on a package index may be a stranger's."""
    files = " ".join(f"FOLDER/{name}-*.whl" for name in wheels)
    return f"Install it again with `pip install --force-reinstall {files}`"
