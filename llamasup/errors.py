"""The errors that llamasup raises.

LlamasupError
├── InputError     what was asked for is wrong, and nothing was launched (exit status 2)
├── BuildError     the pinned server could not be built
├── DownloadError  a model could not be fetched or converted
└── ServerError    the server could not start, or died
"""

import textwrap
from collections.abc import Iterable


class LlamasupError(Exception):
    """The base of our errors. The message gives the cause and the next step."""


class InputError(LlamasupError, ValueError):
    """Everything that is wrong with what was asked for, one fault a string."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        listed = ("  - " + fault.replace("\n", "\n    ") for fault in self.faults)
        return "\n".join([f"{len(self.faults)} faults:", *listed])


class BuildError(LlamasupError):
    """The pinned server could not be built, or is not what was asked for."""


class DownloadError(LlamasupError):
    """A model could not be fetched or converted."""


class ServerError(LlamasupError):
    """The server could not start, or died."""


def quoted(lines: Iterable[str]) -> str:
    """Another program's output, set off from our own words."""
    return textwrap.indent("\n".join(lines), "  | ")
