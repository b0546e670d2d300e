"""A real build has the backend that it claims, and never falls back to the CPU in silence.

By default this is the CPU build. For another: pytest THIS --backend NAME --server PATH.
"""

import json

import pytest

from llamasup.binary import probe
from llamasup.binary.backend import Backend
from llamasup.binary.manifest import intact_manifest
from llamasup.binary.verify import differences, gather_evidence
from running import CHAT, chat, llamasup


@pytest.fixture
def backend(pytestconfig):
    return Backend(pytestconfig.getoption("--backend"))


def test_verification_tells_it_from_every_other_backend(server, backend):
    manifest = intact_manifest(server)
    assert manifest.backend is backend
    for claimed in (Backend.CPU, Backend.CUDA, Backend.METAL, Backend.VULKAN):
        # With a CMake cache that backs the claim, so that only the binary can give it away.
        cache = manifest.cmake | {"GGML_AVAILABLE_BACKENDS": f"ggml-{claimed}"}
        found = differences(claimed, manifest.cmake, gather_evidence(server, cache))
        assert (found == []) == (claimed is backend), (claimed, found)


def test_it_serves_on_its_device_or_says_that_there_is_none(server, backend, launch, tiny):
    gpus = probe.read_devices(server).gpus
    words = []
    if backend is not Backend.CPU and not gpus:
        refused = llamasup("run", tiny, "--port", 0)
        assert refused.returncode == 1
        assert "finds no device" in refused.stderr and "--allow-cpu" in refused.stderr
        findings = json.loads(llamasup("doctor", "--json").stdout)["findings"]
        assert any(one["severity"] == "problem" for one in findings)
        words = ["--allow-cpu"]
    running = launch(tiny, *words)
    assert f"Device: {gpus[0].name if gpus else 'CPU'}" in running.stdout
    answer = running.http.post(CHAT, json=chat(20)).json()["choices"]
    running.kill_worker()
    assert running.http.post(CHAT, json=chat(20)).json()["choices"] == answer
