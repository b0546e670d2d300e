"""What changed between the options of two binaries."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from llamasup.options.flags import Flag, Flags, long_name
from llamasup.options.removed import REMOVAL_BY_SPELLING

KINDS = ("removed", "renamed", "arity", "choices", "variable", "default", "added")
_SYNONYMS = {"enabled": "true", "on": "true", "disabled": "false", "off": "false"}


@dataclass(frozen=True)
class Change:
    kind: str
    option: str
    old: str | None = None
    new: str | None = None

    def __str__(self) -> str:
        stated = self.old is not None or self.new is not None
        detail = f": {self.old or 'none'} -> {self.new or 'none'}" if stated else ""
        return f"{self.kind:9}{self.option}{detail}"


def diff(old: Flags, new: Flags) -> list[Change]:
    changes = [change for flag in old.live for change in _changes(flag, new)]
    for flag in new.live:
        if not old.has_any(flag.spellings):
            changes.append(Change("added", long_name(flag.names)))
        elif flag.negations and not all(map(old.has_any, (flag.names, flag.negations))):
            twin = flag.negations if old.has_any(flag.names) else flag.names
            changes.append(Change("added", long_name(twin)))
    return sorted(set(changes), key=lambda change: (KINDS.index(change.kind), change.option))


def _changes(before: Flag, new: Flags) -> Iterator[Change]:
    name = long_name(before.names)
    after = next((new.by_spelling[word] for word in before.spellings if word in new), None)
    if after is None:
        if successors := _successors(before, new):
            yield Change("renamed", name, ", ".join(before.spellings), " or ".join(successors))
        else:
            yield Change("removed", name)
        return
    for side in (before.names, before.negations):
        lost = [word for word in side if word not in new]
        if lost and new.has_any(side):
            yield Change(
                "renamed", name, ", ".join(lost), ", ".join(word for word in side if word in new)
            )
        elif lost:  # one of two twins
            yield Change("removed", long_name(lost))
    if name in after.names and long_name(after.names) not in before.names:
        yield Change("renamed", name, name, f"{long_name(after.names)} (the old name still works)")
    if before.arity != after.arity:
        yield Change("arity", name, str(before.arity), str(after.arity))
    if set(before.listed_choices) != set(after.listed_choices):
        yield Change(
            "choices", name, ", ".join(before.listed_choices), ", ".join(after.listed_choices)
        )
    if before.variable != after.variable:
        yield Change("variable", name, before.variable, after.variable)
    # The default of a lone --no-x is stated the other way round from its twin's.
    if name in after.names and not _same_default(before.default, after.default):
        yield Change("default", name, before.default, after.default)


def _successors(flag: Flag, new: Flags) -> list[str]:
    """Find a removed flag's successors in our table, or else in its stub in --help."""
    name = long_name(flag.names)
    if name in REMOVAL_BY_SPELLING:
        named = list(REMOVAL_BY_SPELLING[name].successors)
    else:
        stubs = (stub.description for stub in new if stub.removed and name in stub.names)
        named = re.findall(r"--[\w-]+", next(stubs, ""))
    return [successor for successor in named if successor in new]


def _same_default(old: str | None, new: str | None) -> bool:
    if old is None or new is None:
        return old == new
    if all(re.fullmatch(r"-?\d+\.\d+", text) for text in (old, new)):
        # Older binaries print fewer decimals.
        decimals = min(len(text.partition(".")[2]) for text in (old, new))
        return abs(float(old) - float(new)) <= 0.5001 * 0.1**decimals
    return _SYNONYMS.get(old, old) == _SYNONYMS.get(new, new)
