"""Split models: NAME-00001-of-00003.gguf and its siblings."""

import re
from pathlib import Path

from llamasup.errors import InputError
from llamasup.models.gguf import Header, read_header

_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def shard_names(name: str) -> list[str]:
    """All the files of the model that this file belongs to, the first one first."""
    match = _NUMBERED.fullmatch(name)
    if match is None or int(match[3]) == 0:
        return [name]
    return [f"{match[1]}-{index:05}-of-{match[3]}.gguf" for index in range(1, int(match[3]) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def first_shard(path: Path) -> Path:
    """Return the file that a model is loaded by, given any of its files."""
    first = path.parent / shard_names(path.name)[0]
    # A whole model may have a name that only looks like a shard's.
    return first if first != path and read_header(path).count("split.no") else path


def read_parts(path: Path, *, shards_are_listed: bool = False) -> dict[Path, Header]:
    """Return the header of each of a model's files, given any one. All must be whole."""
    header = read_header(path)
    count = header.count("split.count") or 1
    if count == 1:
        return {path: header}
    shards = shard_paths(path)
    place = header.count("split.no") or 0
    if shards_are_listed:
        if place:
            raise InputError(f"{path} is a later part of a split model. Name the first.")
        return {path: header}
    if len(shards) != count or shards[place : place + 1] != [path]:
        raise InputError(
            f"{path} is part {place + 1} of {count}, and the others are found by its name. "
            f"Name it NAME-{place + 1:05}-of-{count:05}.gguf, or list them with --shard."
        )
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise InputError(f"{path} is split, and lacks {', '.join(missing)}. Put all in one folder.")
    return {shard: read_header(shard) for shard in shards}
