"""An API key, and what its holder may do."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

OWNERS_PATCH = "only-for-its-owner"  # With it, a llama-server keeps keys' prompts apart itself.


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
    cache_group: str | None = None

    @property
    def prompt_owner(self) -> bytes:
        """Prompts are reused only for the same owner. Saved ones are found by these bytes."""
        kind, name = ("group", self.cache_group) if self.cache_group else ("key", self.name or "")
        return f"{kind}-{name.encode().hex()}".encode()


NO_KEY = Key(b"")  # what everyone has where no key is asked for


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def keys_by_digest(unnamed: Iterable[str], named: Iterable[Key]) -> dict[bytes, Key]:
    """A key that is also named has that name's limits.

    Several keys without a name each get a cache group of their own. A single one needs none, and so
    keeps its conversations when it is replaced.
    """
    keys = {key.digest: key for key in named}
    digests = {digest_of(key.encode()) for key in unnamed} - keys.keys()
    for digest in digests:
        keys[digest] = Key(digest, cache_group=digest[:8].hex() if len(digests) > 1 else None)
    return keys


def prompt_owners(unnamed: Iterable[str], named: Iterable[Key]) -> set[bytes]:
    return {key.prompt_owner for key in keys_by_digest(unnamed, named).values() or [NO_KEY]}
