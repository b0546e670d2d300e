"""Finding a CUDA toolkit's parts. Empty files stand for a toolkit, which is gigabytes."""

import os

import pytest

from llamasup.binary import cuda
from llamasup.binary.backend import Backend
from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import load_pin
from llamasup.errors import BuildError, InputError

COMPILER = [
    *("targets/x86_64-linux/include/cuda_runtime.h", "targets/x86_64-linux/include/nvml.h"),
    *(
        "targets/x86_64-linux/include/cccl/cub/cub.cuh",
        "lib64/libcudart.so",
        "lib64/stubs/libcuda.so",
    ),
]
WHEEL = ["include/cublas_v2.h", "lib/libcublas.so.13", "lib/libcublasLt.so.13"]


def folder_of(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def program(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{lines}\n")
    path.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """One without cuBLAS, reached through a wrapper on PATH, on a machine without a GPU."""
    folder = folder_of(tmp_path / "cuda", COMPILER)
    program(tmp_path / "bin" / "nvcc", f"echo '#$ _HERE_={folder}/bin'")
    program(tmp_path / "bin" / "nvidia-smi", "exit 9")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cuda, "SYSTEM", tmp_path / "usr")
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)
    return folder


def test_a_missing_library_is_named_before_anything_is_fetched_or_compiled(toolkit, tmp_path):
    with pytest.raises(
        BuildError, match=r"lacks cuBLAS \(cublas_v2.h, libcublas.so, libcublasLt.so\)\."
    ):
        build(load_pin(), BuildRequest(Backend.CUDA), print)
    assert not (tmp_path / "home").exists()


def test_a_part_can_come_from_a_wheels_folder(toolkit, tmp_path):
    wheel = folder_of(tmp_path / "wheel", WHEEL)
    variables = cuda.find_toolkit([wheel]).variables()
    assert variables["CUDAToolkit_ROOT"] == str(toolkit)
    assert variables["CUDA_cublas_LIBRARY"] == f"{wheel}/lib/libcublas.so.13"
    assert variables["CMAKE_CUDA_STANDARD_INCLUDE_DIRECTORIES"] == f"{wheel}/include"
    assert variables["CMAKE_INSTALL_RPATH"] == f"{toolkit}/lib64;{wheel}/lib"


def test_a_whole_toolkit_that_is_named_wins_over_the_one_on_path(toolkit, tmp_path):
    other = folder_of(tmp_path / "other", COMPILER + WHEEL)
    program(other / "bin" / "nvcc", "")
    assert str(toolkit) not in str(cuda.find_toolkit([other]).variables())


def test_it_compiles_for_the_gpus_that_are_present_or_asks(toolkit, tmp_path):
    request = BuildRequest(Backend.CUDA, cuda_toolkit=[folder_of(tmp_path / "wheel", WHEEL)])
    with pytest.raises(InputError, match="-DCMAKE_CUDA_ARCHITECTURES="):
        build(load_pin(), request, print)
    program(tmp_path / "bin" / "nvidia-smi", r"printf '8.9\n12.0\n8.9\n'")
    assert cuda.present_architectures() == "120-real;89-real"
