"""Why a worker ended. Exit status 1 covers nearly everything, so the log has to tell."""

import re
import shlex
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from llamasup.errors import quoted
from llamasup.events import Level, WorkerLine

SHOWN_LINES = 12

_LESS_MEMORY = "Lower --ctx-size, quantize the cache (-ctk q8_0), or use a smaller model."
# A pattern in the log, the cause, and the next step.
_SIGNATURES = (
    (
        r"unknown model architecture: ('.*')",
        "it does not know the model's architecture, {}",
        "Use a newer llama-server (--server), or another model.",
    ),
    (r"failed to open GGUF file ('.*')", "it could not open {}", "Check that the file is there."),
    (
        r"invalid magic|failed to read (?:magic|key-value)|not within the file bounds|found nan",
        "a model file is damaged",
        "Download or copy it again.",
    ),
    (
        r"insufficient memory|out of memory|failed to allocate|bad_alloc",
        "there is not enough memory",
        _LESS_MEMORY,
    ),
    (
        r"Resource temporarily unavailable",
        "it could not start its threads",
        "Raise the memory or process limit, or lower --threads.",
    ),
    (r"failed to parse grammar", "it could not use the grammar", "Correct the grammar."),
    (
        r"failed to (?:apply|load) lora|failed to load multimodal|mismatch between text model",
        "an adapter or projector does not fit this model",
        "Use one that was made for it.",
    ),
    (
        r"failed to reload model after sleeping",
        "it could not load the model again after sleeping",
        "Keep the model file in place while it is served.",
    ),
    (
        r"Remote RPC server crashed|Failed to connect to",
        "an RPC server is not answering",
        "Check the servers that --rpc names.",
    ),
)
_SIGNALS = {
    signal.SIGKILL: f"The kernel does that when memory runs out (see dmesg). {_LESS_MEMORY}",
    signal.SIGBUS: "A model file was probably changed while in use. Replace files by renaming.",
    signal.SIGILL: "It was built for another CPU. Build it again here, adding --force.",
}
_ABORT = re.compile(r"GGML_ASSERT|^\S+\.(?:c|cpp|cu):\d+: |^ +what\(\): ")
_READ_THE_LOG = "Read the log lines below; --verbose gives more of them."


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    next_step: str

    def report(self, what: str, argv: Sequence[str], log: Sequence[WorkerLine]) -> str:
        lines = [line.text[:300] for line in log][-SHOWN_LINES:] or ["(none)"]
        return (
            f"llama-server {what}: {self.cause}.\n{self.next_step}\n"
            f"Command: {shlex.join(argv)}\nLast log lines:\n{quoted(lines)}"
        )


def diagnose(status: int, log: Sequence[WorkerLine]) -> Diagnosis:
    ending = describe_exit(status)
    # A signal from outside says more than whatever the log held at the time.
    for number, next_step in _SIGNALS.items():
        if status == -number:
            return Diagnosis(ending, next_step)
    if status in (0, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP):
        return Diagnosis(f"something stopped it ({ending})", "Stop llamasup, not its worker.")
    for line in log:  # the first error is the cause; the rest follow from it
        for pattern, cause, next_step in _SIGNATURES:
            if match := re.search(pattern, line.text):
                return Diagnosis(f"{cause.format(*match.groups())} ({ending})", next_step)
    # After a signal, the log's errors may be old ones; only an abort's own message counts.
    reasons = (
        line.text[:300]
        for line in log
        if _ABORT.search(line.text) or (status > 0 and line.level is Level.ERROR)
    )
    first = next(reasons, None)
    return Diagnosis(f"{first} ({ending})" if first else ending, _READ_THE_LOG)


def describe_exit(status: int) -> str:
    """`status` is as `subprocess` gives it: negative for a signal."""
    if status >= 0:
        return f"exit status {status}"
    names = (known.name for known in signal.Signals if known == -status)
    return f"killed by {next(names, f'signal {-status}')}"
