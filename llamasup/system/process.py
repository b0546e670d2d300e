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
_GUARD = """
trap '' HUP INT TERM
read -r _
[ $# = 0 ] || command -p rm -rf -- "$@"
kill -s KILL 0
"""

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    # A forked copy of this process would otherwise keep the guards waiting.
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class GuardedProcess:
    """A child and its descendants. Its stdout and stderr arrive together on `output`."""

    def __init__(
        self,
        argv: Sequence[str | Path],
        environment: Mapping[str, str],
        scratch: Sequence[Path] = (),
    ) -> None:
        """Start `argv`. The guard removes the `scratch` folders if we die without closing."""
        watched, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "llamasup-guard", *scratch],
                stdin=watched,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                process_group=0,
            )
        finally:
            os.close(watched)
        try:
            self.child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                process_group=self._guard.pid,
            )
        except BaseException:
            self._end_group()
            raise
        assert self.child.stdout is not None
        self.output = self.child.stdout

    def kill(self) -> None:
        """Kill whatever is left of the group. Safe to call again."""
        self.child.kill()
        if self._guard.returncode is None:
            self._end_group()

    def _end_group(self) -> None:
        # The guard is not reaped yet, so its id cannot have gone to another group.
        # macOS reports a group of zombies as a permission error.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.wait()
        _lifelines.discard(self._lifeline)
        os.close(self._lifeline)
