"""Child processes that cannot outlive us.

A tiny shell leads each child's process group and waits on a pipe from us. However we end,
even by SIGKILL, the pipe closes and the shell kills the group. Unlike PR_SET_PDEATHSIG this
covers grandchildren and works on macOS. The separate group also keeps a terminal's Ctrl-C
from the child, so we decide when it stops.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# SIGHUP is ignored because the kernel sends it to an orphaned group with a stopped member.
# A folder is removed twice, since a worker may have added a file during the first time.
_GUARD = """
trap '' HUP INT TERM
read -r _
for attempt in 1 2; do command -p rm -rf -- {folders}; done
kill -s KILL 0
"""

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    # A forked copy of this process would otherwise keep the guards waiting.
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class Guard:
    """The leader of a process group. If we die, it removes the `scratch` folders and kills it."""

    def __init__(self, scratch: Sequence[Path]) -> None:
        # They stay out of its arguments, or `pkill -f llamasup` would kill it along with us.
        folders = {f"FOLDER{number}": str(path) for number, path in enumerate(scratch)}
        script = _GUARD.format(folders=" ".join(f'"${name}"' for name in folders))
        watched, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", script],
                stdin=watched,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=folders,
                process_group=0,
            )
        except BaseException:
            self._drop_lifeline()
            raise
        finally:
            os.close(watched)
        self.group = self._shell.pid

    def end_group(self) -> None:
        """Kill the group, and leave the folders. Safe to call again."""
        if self._shell.returncode is not None:
            return
        # The guard is not reaped yet, so its id cannot have gone to another group.
        # macOS reports a group of zombies as a permission error.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGKILL)
        self._shell.wait()
        self._drop_lifeline()

    def _drop_lifeline(self) -> None:
        _lifelines.discard(self._lifeline)
        os.close(self._lifeline)


class GuardedProcess:
    """A child and its descendants. Its stdout and stderr arrive together on `output`."""

    def __init__(
        self,
        argv: Sequence[str | Path],
        environment: Mapping[str, str],
        scratch: Sequence[Path] = (),
    ) -> None:
        """Start `argv`. The guard removes the `scratch` folders if we die without closing."""
        self._guard = Guard(scratch)
        try:
            self.child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                process_group=self._guard.group,
            )
        except BaseException:
            self._guard.end_group()
            raise
        assert self.child.stdout is not None
        self.output = self.child.stdout

    def kill(self) -> None:
        """Kill whatever is left of the group. Safe to call again."""
        self.child.kill()
        self._guard.end_group()
