"""What a new llama.cpp means for us, from the two source trees alone."""

import filecmp
import fnmatch
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.git import NOT_SOURCE
from llamasup.binary.source import apply_patch
from llamasup.errors import BuildError

# The files behind each part of the server's contract. Patterns, so that a split file is followed.
CONTRACT = {
    "arguments": ["common/arg.*", "common/common.h", "common/preset.*"],
    "routes": [
        "tools/server/server.cpp",
        "tools/server/server-http*",
        "tools/server/server-stream*",
    ],
    "request fields": [
        "tools/server/server-schema*",
        "tools/server/server-chat*",
        "tools/server/server-common*",
    ],
    "reply keys": [
        "tools/server/server-task*",
        "tools/server/server-context*",
        "tools/server/server-models*",
    ],
    "metrics": ["tools/server/server-task*", "tools/server/server-context*"],
}


@dataclass(frozen=True)
class SourceChanges:
    changed: list[str]
    touched: dict[str, list[str]]  # by patch: those of its files that changed
    failures: dict[str, str]  # by patch: why it does not apply
    contract: dict[str, list[str]]

    def __str__(self) -> str:
        lines = [f"{len(self.changed)} files changed.", "", "Patches:"]
        for patch, files in self.touched.items():
            lines.append(f"  {patch}: {'DOES NOT APPLY' if patch in self.failures else 'applies'}")
            lines += [f"    changed: {file}" for file in files]
        lines += ["", "Files behind the server's contract:"]
        lines += [
            f"  {part}: {', '.join(files) or 'unchanged'}" for part, files in self.contract.items()
        ]
        return "\n".join(lines)


def compare(old: Path, new: Path, patches: Sequence[Path], scratch: Path) -> SourceChanges:
    """Both trees are unpatched, and stay so."""
    before, after = _files(old), _files(new)
    same = {name for name in before & after if filecmp.cmp(old / name, new / name, shallow=False)}
    changed = sorted((before | after) - same)
    trial = shutil.copytree(new, scratch / "trial", ignore=shutil.ignore_patterns(*NOT_SOURCE))
    touched, failures = {}, {}
    for patch in patches:
        files = re.findall(r"^\+\+\+ b/(\S+)", patch.read_text(), re.MULTILINE)
        touched[patch.name] = [name for name in files if name in changed]
        try:
            apply_patch(patch, trial)
        except BuildError as error:
            failures[patch.name] = str(error)
    contract = {
        part: [name for pattern in patterns for name in fnmatch.filter(changed, pattern)]
        for part, patterns in CONTRACT.items()
    }
    return SourceChanges(changed, touched, failures, contract)


def _files(tree: Path) -> set[str]:
    paths = (path.relative_to(tree) for path in tree.rglob("*") if path.is_file())
    return {str(path) for path in paths if NOT_SOURCE.isdisjoint(path.parts)}
