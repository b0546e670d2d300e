"""Our CMake variables and verification, against the pin's own CMake files."""

import dataclasses
import json
import re

import pytest

from llamasup.binary.backend import Backend
from llamasup.binary.devices import Device
from llamasup.binary.pin import load_pin
from llamasup.binary.probe import Devices
from llamasup.binary.recipe import ACCELERATORS, IGNORED, cmake_variables, parse_definitions
from llamasup.binary.source import prepare_source
from llamasup.binary.verify import Evidence, differences
from llamasup.errors import InputError

PIN = load_pin()


@pytest.fixture(scope="module")
def source():
    return prepare_source(PIN, print)


def test_every_backend_of_the_pin_is_set(source):
    text = (source / "ggml" / "src" / "CMakeLists.txt").read_text()
    theirs = {name.upper() for name in re.findall(r"ggml_add_backend\((\w+)\)", text)}
    assert theirs == {*ACCELERATORS, "CPU", "BLAS", "RPC"}
    assert {f"GGML_{name}" for name in theirs} <= set(cmake_variables(PIN, Backend.CPU, {}))


def test_every_old_name_of_the_pin_is_refused(source):
    text = (source / "CMakeLists.txt").read_text()
    old = set(re.findall(r"llama_option_depr\(\w+ +(\w+)", text))
    assert "LLAMA_METAL" in old
    assert old <= set(IGNORED)


@pytest.mark.parametrize(
    ("argument", "fix"),
    [
        ("-DLLAMA_METAL=OFF", "--backend"),
        ("-DGGML_METAL:BOOL=ON", "--backend"),
        ("-DLLAMA_NATIVE=OFF", "-DGGML_NATIVE"),
        ("-DGGML_CUDA_FA=OFF", "not a CUDA build"),
        ("-DGGML_AVX512=OFF", "-DGGML_NATIVE=OFF"),
        ("-DGGML_RPC_RDMA=ON -DGGML_RPC=OFF", "-DGGML_RPC=ON"),
        ("--fresh", "-DNAME=VALUE"),
    ],
)
def test_an_argument_without_effect_is_refused(argument, fix):
    with pytest.raises(InputError, match=fix):
        cmake_variables(PIN, Backend.CPU, parse_definitions(argument.split()))


def test_the_real_build_is_recorded(server):
    manifest = json.loads(server.with_name("manifest.json").read_text())
    assert (manifest["commit"], manifest["tree"]) == (PIN.commit, PIN.tree)
    assert manifest["cmake"]["GGML_METAL"] == manifest["cmake"]["GGML_CUDA"] == "OFF"


def test_each_kind_of_evidence_can_fail_a_build():
    variables = cmake_variables(PIN, Backend.CUDA, {})
    cache = variables | {"GGML_AVAILABLE_BACKENDS": "ggml-cpu;ggml-cuda"}
    sound = Evidence(
        cache, PIN.short_commit, Devices((Device("CUDA0", "a GPU", "CUDA0"),), True, ""), False
    )

    def found(**changes):
        return differences(Backend.CUDA, variables, dataclasses.replace(sound, **changes))

    assert found() == []
    assert found(devices=Devices((), True, "")) == []  # built for another machine
    assert "no sign of CUDA" in found(devices=Devices((), False, ""))[0]
    assert "MTL0" in found(devices=Devices((Device("MTL0", "a GPU", "MTL0"),), True, ""))[0]
    assert "commit 1234567" in found(commit="1234567")[0]
    assert "CUDA backend is missing" in found(cmake_cache=variables)[0]
