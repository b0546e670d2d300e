"""What a launch does without, given its binary and its environment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from llamasup.binary import environment
from llamasup.binary.locate import Binary
from llamasup.binary.pin import load_pin

# --help does not show which of these limits a binary has, so they are worded as conditions.
_UNPINNED_LIMITS = (
    "without /models/sse, there is no load progress and the device in use is not verified.",
    "without a dry run, memory is a rough estimate, and layers may go to the CPU unnoticed.",
    "options that came after it are refused, and some defaults differ (`llamasup options --diff`).",
    "it may parse --logit-bias and its like and never apply them; `run` then warns.",
)


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    PROBLEM = "problem"  # `llamasup run` would fail


@dataclass(frozen=True)
class Finding:
    topic: str
    severity: Severity
    text: str
    fix: str | None = None


def limits(binary: Binary) -> list[str]:
    """List what works less well with this binary than with the pinned build."""
    pin, manifest = load_pin(), binary.manifest
    found = []
    if manifest is None or manifest.commit != pin.commit:
        found += [f"It is not the pin: {limit}" for limit in _UNPINNED_LIMITS]
    for patch in pin.patches:
        if not binary.has_patch(patch.name):
            effects = re.findall("^Without it: (.*)", patch.read_text(), re.MULTILINE)
            found += [f"It lacks {patch.name}: {effect}" for effect in effects]
    return found


def stray_inputs(binary: Binary | None) -> Iterator[Finding]:
    """Report the variables and config files that llama-server would read if it ran alone."""
    ignored = environment.ignored_variables(binary.variables if binary else ())
    if config := environment.user_config():
        ignored.append(str(config))
    if environment.SYSTEM_CONFIG.exists():
        if binary is None or binary.has_patch("implicit-config"):
            ignored.append(str(environment.SYSTEM_CONFIG))
        else:
            text = f"{environment.SYSTEM_CONFIG} cannot be hidden from this llama-server."
            fix = "It may change the options: remove it, or use the pinned build."
            yield Finding("environment", Severity.WARNING, text, fix)
    if ignored:
        text = f"Ignoring {', '.join(ignored)}: options come only from the command line."
        fix = "Write those that you want as options, and unset or remove the rest."
        yield Finding("environment", Severity.NOTE, text, fix)
