"""What the installed units need of our cache, even while they are stopped."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from llamasup.errors import InputError
from llamasup.integrations.systemd.install import SERVICE, SYSTEM_FOLDER, user_folder
from llamasup.plan.config.config import read_config
from llamasup.system.files import read_text


def needed_by_units() -> dict[Path, str]:
    """Return each path that a unit, its drop-ins or its config names, with the reason."""
    needed: dict[Path, str] = {}
    for folder in (SYSTEM_FOLDER, user_folder()):
        for unit in (folder / SERVICE, *folder.glob(f"{SERVICE}.d/*.conf")):
            if unit.exists():
                needed |= dict.fromkeys(_paths_in(read_text(unit)), f"named by {unit}")
    return needed


def _paths_in(unit: str) -> Iterator[Path]:
    lines = re.findall(r"(?m)^\s*(?:Environment|ExecStart)\s*=(.*)", unit.replace("\\\n", " "))
    for line in lines:
        words = []
        with contextlib.suppress(ValueError):  # systemd ignores a line with an open quote too.
            words = [word.replace("%%", "%").replace("$$", "$") for word in shlex.split(line)]
        values = (re.sub(r"^[\w-]+=", "", word) for word in words)
        paths = [Path(re.sub("^%h", lambda _: str(Path.home()), value)) for value in values]
        yield from filter(Path.is_absolute, paths)
        for config in paths[words.index("serve") + 1 :][:1] if "serve" in words else ():
            with contextlib.suppress(InputError):
                entries = read_config(config).entries
                yield from filter(None, (entry.settings.server for entry in entries))
