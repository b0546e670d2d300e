"""An API key, and what its holder may do."""

import hashlib
from dataclasses import dataclass, field
from enum import IntEnum


class Priority(IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2


@dataclass(frozen=True)
class Key:
    """The defaults are those of a key without a name, which has every right."""

    digest: bytes = field(repr=False)
    name: str | None = None
    admin: bool = True
    models: frozenset[str] | None = None  # the models and presets that it may use; None for all
    priority: Priority = Priority.NORMAL
    max_running: int | None = None
    requests_per_minute: int | None = None


NO_KEY = Key(b"")  # what everyone has where no key is asked for


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
