"""A real systemd in namespaces of its own, on a machine that need not have booted with one."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import psutil

from prerequisites import require
from running import until

_SCRIPT = Path(__file__).with_name("boot_systemd.sh")
_USER = {"XDG_RUNTIME_DIR": "/run/user/0", "XDG_CONFIG_HOME": "/run/config"}


class Systemd:
    def __init__(self, first_process):
        self._first = first_process

    def run(self, *words, check=True):
        enter = ["nsenter", "--target", self._first.pid, "--mount", "--pid", "--cgroup", "--"]
        result = subprocess.run(
            list(map(str, [*enter, *words])), capture_output=True, text=True, env=os.environ | _USER
        )
        assert not (check and result.returncode), result.stderr + self.journal()
        return result

    def journal(self, *words):
        return self.run("journalctl", "--no-pager", "--lines=100", *words, check=False).stdout

    def find(self, word):
        """Its processes that have this word in their command."""
        found = []
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (word in process.cmdline())
        return found


@contextlib.contextmanager
def booted():
    mounts = [one.mountpoint for one in psutil.disk_partitions(all=True) if one.fstype == "cgroup2"]
    is_possible = mounts and os.geteuid() == 0 and Path("/lib/systemd/systemd").exists()
    require(is_possible, "root, systemd and a cgroup2 mount")
    own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)[1]
    group = Path(mounts[0], own, f"llamasup-test-{os.getpid()}")
    group.mkdir()
    unshare = ["unshare", "--cgroup", "--mount", "--pid", "--uts", "--ipc", "--mount-proc"]
    joining = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
    parent = psutil.Popen([*joining, *unshare, "--fork", "--kill-child", "sh", _SCRIPT])
    try:
        systemd = Systemd(until(parent.children)[0])
        until(lambda: not systemd.run("systemctl", "is-active", "user", check=False).returncode)
        yield systemd
    finally:
        parent.kill()
        parent.wait()
        until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()
