"""A short run of scripts/soak.py."""

import subprocess
import sys

import pytest

import soak


@pytest.mark.skipif(sys.platform != "linux", reason="it needs ptrace")
def test_no_guarantee_breaks():
    words = ["--requests", "300", "--faults", "8", "--loads", "3"]
    result = subprocess.run([sys.executable, soak.__file__, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "300 requests" in result.stdout
