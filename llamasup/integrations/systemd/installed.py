"""What the installed units need of our cache, even while they are stopped."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from llamasup.errors import InputError
from llamasup.integrations.systemd.install import unit_folder
from llamasup.integrations.systemd.unit import SERVICE, words
from llamasup.plan.config.config import read_config
from llamasup.system.files import read_text


def needed_by_units() -> dict[Path, str]:
    """Return each path that a unit, its drop-ins or its config names, with the reason."""
    needed: dict[Path, str] = {}
    for folder in (unit_folder(for_user=False), unit_folder(for_user=True)):
        for unit in (folder / SERVICE, *folder.glob(f"{SERVICE}.d/*.conf")):
            if unit.exists():
                needed |= dict.fromkeys(_paths_in(read_text(unit)), f"named by {unit}")
    return needed


def _paths_in(unit: str) -> Iterator[Path]:
    given = [*words(unit, "Environment"), *words(unit, "ExecStart")]
    values = (re.sub(r"^[\w-]+=", "", word) for word in given)
    paths = [Path(re.sub("^%h", lambda _: str(Path.home()), value)) for value in values]
    yield from filter(Path.is_absolute, paths)
    for before, config in zip(given, paths[1:], strict=False):
        if before == "serve":
            with contextlib.suppress(InputError):
                entries = read_config(config).entries
                yield from filter(None, (entry.settings.server for entry in entries))
