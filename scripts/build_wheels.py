"""Build the wheels that hold the pinned server and its GPU backends. See docs/releasing.md."""

import platform
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llamasup.binary.backend import Backend, choose_backend
from llamasup.binary.chat_page import build_chat_page
from llamasup.binary.pin import load_pin
from llamasup.binary.recipe import parse_definitions
from llamasup.binary.source import prepare_source
from llamasup.binary.wheel import EXTRAS
from llamasup.cli.common import reporting
from llamasup.errors import InputError
from llamasup.units import shown_size
from wheels.package import ROOT, Packer
from wheels.portable import compile_portable, recipe_for


class Wheel(StrEnum):
    SERVER = "server"
    VULKAN = "vulkan"
    CUDA = "cuda"


def main(
    wheels: Annotated[
        list[Wheel] | None, typer.Argument(help="Which to build; by default, the server's.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The folder for the wheels.")] = ROOT / "dist",
    cmake: Annotated[
        list[str] | None, typer.Option("-D", metavar="NAME=VALUE", help="A CMake variable.")
    ] = None,
    cuda_toolkit: Annotated[
        list[Path] | None,
        typer.Option(exists=True, resolve_path=True, help="A folder of the CUDA toolkit."),
    ] = None,
) -> None:
    """Build llamasup's platform wheel, or the wheels of its GPU extras."""
    with reporting() as console:
        pin, definitions = load_pin(), parse_definitions(cmake or [])
        # Every toolkit is checked before anything is compiled.
        recipes = [
            recipe_for(pin, _backend(wheel), definitions, cuda_toolkit or ())
            for wheel in wheels or [Wheel.SERVER]
        ]
        packer = Packer(prepare_source(pin, console), output, console)
        for recipe in recipes:
            compiled = compile_portable(pin, recipe, console)
            if recipe.backend in EXTRAS:
                path = packer.extra_wheel(recipe.backend, compiled)
            else:
                path = packer.server_wheel(recipe.backend, compiled, build_chat_page(pin, console))
            console.result(f"{path} ({shown_size(path.stat().st_size)})")


def _backend(wheel: Wheel) -> Backend:
    if platform.system() == "Linux":
        return Backend.CPU if wheel is Wheel.SERVER else Backend(wheel)
    if wheel is Wheel.SERVER and choose_backend(Backend.AUTO) is Backend.METAL:
        return Backend.METAL
    raise InputError("Wheels are built on Linux, and the server's also on Apple silicon.")


if __name__ == "__main__":
    typer.run(main)
