"""What a config says of a model besides its options: its names, and when it is loaded."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llamasup.binary.environment import sets_an_option
from llamasup.options import readers

MAX_REPLICAS = 64
Variables = Mapping[str, str]


@dataclass(frozen=True)
class Policy:
    aliases: tuple[str, ...] = ()
    preload: bool = False
    pinned: bool = False
    idle_unload: float = 0  # seconds; 0 for never
    replicas: int = 1
    env: tuple[Variables, ...] = ({},)  # one for all replicas, or one for each
    # Only `run` sets these two.
    catch_all: bool = False  # It gets every request, whatever its route and the name in it.
    essential: bool = False  # The server is unhealthy without it, and ends if it fails.


def model_name(value: object) -> str:
    name = readers.text(value)
    if "," in name or not name.isprintable() or name != name.strip():
        raise ValueError(f"{name!r} has a comma, a control character or a space at its end.")
    return name


def model_names(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else readers.text(value).split(",")
    return tuple(model_name(readers.text(name).strip()) for name in listed)


def _idle_unload(value: object) -> float:
    return 0 if str(value).lower() in ("never", "off", "false") else readers.duration(value)


def _env(value: object) -> tuple[Variables, ...]:
    tables: Any = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(table, Mapping) for table in tables):
        raise ValueError('needs a table, or one for each replica. Write { NAME = "value" }.')
    return tuple(dict(map(_variable, table.items())) for table in tables)


def _variable(pair: tuple[str, object]) -> tuple[str, str]:
    name, value = pair
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} is not a variable's name. Use letters, digits and _.")
    if sets_an_option(name):
        raise ValueError(f"{name} would set an option behind the checks. Write the option itself.")
    if type(value) not in (str, int) or "\0" in str(value):
        raise ValueError(f"{name} needs text or a whole number. Put the value in quotes.")
    return name, str(value)


READERS: dict[str, Callable[[object], object]] = {
    "aliases": model_names,
    "preload": readers.switch,
    "pinned": readers.switch,
    "idle_unload": _idle_unload,
    "replicas": readers.whole(1, MAX_REPLICAS),
    "env": _env,
}
