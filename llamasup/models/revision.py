"""Which commit of a hub repository a model was taken from."""

from collections.abc import MutableMapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Revision:
    """One commit of a repository on the hub."""

    repository: str
    commit: str
    files: tuple[str, ...]
    cached_main: str | None = None  # the commit that the cache called main, when we looked


Revisions = MutableMapping[object, Revision]  # by what was asked of the hub
