"""Build the wheel for a release, which carries the chat page. Usage: build_wheel.py [FOLDER]"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from llamasup.binary.chat_page import SHIPPED, build_chat_page
from llamasup.binary.pin import load_pin
from llamasup.cli.common import reporting

ROOT = Path(__file__).parent.parent


def build_wheel(page: Path, output: Path) -> None:
    """Work in a copy, so that a later `pip install .` finds no built file in the checkout."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("llamasup", "vendor-build"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for file in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / file, copy)
        shutil.copytree(page, Path(copy, "llamasup", SHIPPED.name))
        pip = [sys.executable, "-m", "pip", "wheel", "--no-deps"]
        subprocess.run([*pip, "--wheel-dir", str(output), copy], check=True)


if __name__ == "__main__":
    with reporting() as console:
        build_wheel(build_chat_page(load_pin(), console), ROOT.joinpath(*sys.argv[1:] or ["dist"]))
