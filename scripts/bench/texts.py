"""Prompts for the workloads. Those of two seeds have nothing to reuse from each other."""

import random
import re

from bench.chat import Message

_THINGS = ["lamp", "rope", "barrel", "ladder", "kettle", "basket", "hammer", "wheel", "bell"]
_PLACES = ["harbor", "mill", "tower", "market", "bridge", "cellar", "garden", "school", "farm"]
_PEOPLE = ["baker", "sailor", "doctor", "farmer", "teacher", "miner", "painter", "judge"]
_DEEDS = ["carried", "sold", "found", "repaired", "dropped", "painted", "borrowed", "hid"]
_FIELDS = ["name", "size", "price", "color", "weight", "height", "width", "depth", "count"]


def sentences(seed: int, count: int) -> str:
    pick = random.Random(seed).choice
    return " ".join(
        f"The {pick(_PEOPLE)} {pick(_DEEDS)} a {pick(_THINGS)} near the {pick(_PLACES)}."
        for _ in range(count)
    )


def opening(seed: int, count: int) -> list[Message]:
    """It has a system message, or a template's own would be a prefix that all share."""
    return [
        {"role": "system", "content": f"{seed} is your number. You are a writer."},
        {"role": "user", "content": f"{sentences(seed, count)} Write a long story about that."},
    ]


def follow_up(turn: int) -> Message:
    return {"role": "user", "content": f"Go on, and tell of the {_PLACES[turn % len(_PLACES)]}."}


def source_file(seed: int) -> str:
    chance = random.Random(seed)
    return "\n".join(
        f"def get_{field}({thing}):\n    return {thing}.{field} + {chance.randrange(10, 100)}\n"
        for field, thing in zip(chance.sample(_FIELDS, 9), chance.sample(_THINGS, 9), strict=True)
    )


def edit(source: str) -> list[Message]:
    """SmolLM2 copies the file on these words. Asked to rename something, it makes up another."""
    number = re.findall(r"\d+", source)[1]
    order = f"Rewrite this whole file, and change {number} to 100."
    return [
        {"role": "system", "content": "You edit code."},
        {"role": "user", "content": f"```python\n{source}```\n{order}"},
    ]


def short_order(seed: int) -> list[Message]:
    return [
        {"role": "system", "content": "You are a writer."},
        {"role": "user", "content": f"Write a long story. {sentences(seed, 1)}"},
    ]
