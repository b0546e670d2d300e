"""llamasup as pip installs it from wheels, run where it can find no other program."""

import contextlib
import re
import shutil
import subprocess
import sys

from llamasup.system.tools import helper_environment

PYPI_BYTES = 100 << 20
UBUNTU_22_04_GLIBC = 35


class Installed:
    def __init__(self, folder, wheels, *extras):
        self.programs = folder / "bin"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [shutil.which("env"), "-u", "PYTHONPATH", self.programs / "pip", "--quiet", "install"]
        names = ("llamasup", *(f"llamasup_{extra}" for extra in extras))
        files = [file for name in names for file in wheels.glob(f"{name}-*.whl")]
        subprocess.run([*pip, "--only-binary=:all:", *files], check=True)
        (self.site,) = folder.resolve().glob("lib/python*/site-packages")
        self.server = self.site / "llamasup" / "bin" / "llama-server"

    def command(self, home, **variables):
        environment = {"PATH": self.programs, "HOME": home, "LLAMASUP_HOME": home} | variables
        settings = (f"{name}={value}" for name, value in environment.items())
        return [shutil.which("env"), "-i", *settings, self.programs / "llamasup"]

    def run(self, home, *words, **variables):
        command = [*self.command(home, **variables), *words]
        return subprocess.run(command, cwd=home, capture_output=True, text=True)


def oldest_glibc(wheel):
    """The minor version that the wheel's name promises, once auditwheel has agreed with it."""
    programs = helper_environment("auditwheel", [["auditwheel>=6.8,<7"]], print)
    report = subprocess.check_output([programs / "auditwheel", "show", wheel], text=True)
    # For an extra, whose other libraries are elsewhere, this is the tag that its symbols allow.
    (tag, *_) = re.findall(r'platform tag(?::| to) "(manylinux\w+)"', " ".join(report.split()))
    assert tag in wheel.name
    return int(tag.split("_")[2])


@contextlib.contextmanager
def replaced(path, content):
    kept = path.rename(path.with_suffix(".kept"))
    try:
        if content is not None:
            path.write_text(content)
        yield
    finally:
        kept.replace(path)
