"""Finding LM Studio's models, as its own `lms` command does."""

import contextlib
import json
import os
from pathlib import Path

from llamasup.errors import InputError
from llamasup.system.files import read_text


def models_folder() -> Path:
    home = _home()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if named := json.loads(read_text(home / "settings.json"))["downloadsFolder"]:
            return Path(named)
    return home / "models"


def _home() -> Path:
    if named := os.environ.get("LMSTUDIO_HOME"):
        return Path(named)
    with contextlib.suppress(InputError):
        if named := read_text(Path.home() / ".lmstudio-home-pointer").strip().strip('"'):
            return Path(named)
    earlier = Path.home() / ".cache/lm-studio"
    return earlier if os.access(earlier, os.F_OK) else Path.home() / ".lmstudio"
