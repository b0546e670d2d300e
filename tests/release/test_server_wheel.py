"""The platform wheel serves a model with no compiler, git or CMake, away from the checkout."""

import json
import platform
import shutil
import sys
import zipfile
from pathlib import Path

import httpx
import psutil
import pytest

from installed import PYPI_BYTES, UBUNTU_22_04_GLIBC, oldest_glibc, replaced
from llamasup.binary.pin import load_pin
from prerequisites import require
from running import CHAT, bare_server, chat

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It is about Linux's libraries.")
only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It is about x86-64.")
EVERY_LINUX_HAS = (
    *("ld-linux", "libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so"),
    *("libstdc++.so", "libgcc_s.so"),
)


@pytest.fixture(scope="module")
def wheel(wheels):
    (path,) = wheels("server").glob("llamasup-*.whl")
    return path


@pytest.fixture(scope="module")
def installed(install, wheel):
    return install(wheel.parent)


def libraries(process):
    return {Path(one.path) for one in process.memory_maps() if ".so" in Path(one.path).suffixes}


def test_it_answers_and_serves_the_chat_page(installed, start):
    running = start(installed)
    assert running.worker.exe() == str(installed.server)
    answer = running.http.post(CHAT, json=chat(8)).json()
    assert answer["usage"]["completion_tokens"] == 8
    running.kill_worker()
    assert running.http.post(CHAT, json=chat(8)).json()["choices"] == answer["choices"]
    assert "<html" in running.http.get("/index.html").text
    assert "MIT License" in running.http.get("/LICENSES.txt").text
    assert "Using" not in running.stderr


def test_doctor_finds_the_pin_and_asks_for_no_compiler(installed, tmp_path):
    findings = json.loads(installed.run(tmp_path, "doctor", "--json").stdout)["findings"]
    assert [one for one in findings if one["severity"] != "ok" and "GPU" not in one["text"]] == []
    assert f"with all {len(load_pin().patches)} patches" in str(findings)


def test_it_fits_on_pypi_and_holds_the_licences(wheel):
    assert wheel.stat().st_size < PYPI_BYTES
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (one for one in archive.namelist() if one.endswith("licenses/LICENSES.txt"))
        text = archive.read(name).decode()
    assert "The ggml authors" in text and "cpp-httplib" in text
    assert ("GCC RUNTIME LIBRARY EXCEPTION" in text) == (sys.platform == "linux")


@only_on_linux
def test_its_tag_is_true_and_admits_ubuntu_22_04(wheel):
    assert oldest_glibc(wheel) <= UBUNTU_22_04_GLIBC


@only_on_linux
def test_it_needs_no_library_that_a_system_may_lack(installed, start):
    others = (
        one for one in libraries(start(installed).worker) if installed.site not in one.parents
    )
    assert [one for one in others if not one.name.startswith(EVERY_LINUX_HAS)] == []


@only_on_x86
@pytest.mark.parametrize(
    ("cpu", "variant"), [("qemu64", "x64"), ("Nehalem", "sse42"), ("Haswell", "haswell")]
)
def test_it_picks_the_best_instructions_of_any_cpu(installed, tiny, tmp_path, cpu, variant):
    require(shutil.which("qemu-x86_64"), "qemu-user")
    emulated = tmp_path / "emulated"
    emulated.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu {cpu} "{installed.server}" "$@"\n')
    emulated.chmod(0o755)
    with bare_server(emulated, "-m", tiny, "-c", 256) as (url, process):
        names = {one.name for one in libraries(psutil.Process(process.pid))}
        assert {name for name in names if "ggml-cpu" in name} == {f"libggml-cpu-{variant}.so"}
        answer = httpx.post(url + CHAT, json=chat(4), timeout=60, trust_env=False).json()
    assert answer["usage"]["completion_tokens"] == 4


def user_build(installed, home, pin_folder):
    """Put a copy of the wheel's server where `llamasup build` would leave one."""
    folder = home / "cache" / "llama.cpp" / pin_folder / "cpu-00000000"
    shutil.copytree(installed.server.parent, folder)
    folder.with_name("default").symlink_to(folder.name)
    return (folder / "llama-server").resolve()


def test_a_build_of_the_users_wins(installed, start, tmp_path):
    own = user_build(installed, tmp_path, load_pin().folder.name)
    assert start(installed).worker.exe() == str(own)


def test_an_outdated_build_keeps_the_wheels_server_out_until_it_is_left(installed, start, tmp_path):
    own = user_build(installed, tmp_path, f"{load_pin().short_commit}-00000000")
    report = installed.run(tmp_path, "doctor").stdout
    assert "the next `llamasup run` repeats it" in report
    link = Path(report.partition("instead, delete ")[2].splitlines()[0])
    assert link.resolve() == own.parent
    link.unlink()
    assert start(installed).worker.exe() == str(installed.server)


def test_a_server_with_other_patches_is_announced(installed, start, request):
    patch = installed.site / "llamasup" / "vendor-build" / "patches" / "9999-new.patch"
    patch.write_text("A newer llamasup has this.\n")
    request.addfinalizer(patch.unlink)
    assert "is not of this llamasup's pin and patches" in start(installed).stderr


def test_a_missing_file_is_named(installed, tiny, tmp_path):
    with replaced(installed.server.with_name("ggml-rpc-server"), None):
        refused, report = installed.run(tmp_path, "check", tiny), installed.run(tmp_path, "doctor")
    assert refused.returncode == 2
    assert "ggml-rpc-server is missing" in refused.stderr
    assert "--force-reinstall" in report.stdout and "llamasup build" not in report.stdout


@only_on_linux
def test_asking_for_a_gpu_names_the_extras(installed, tiny, tmp_path):
    refused = installed.run(tmp_path, "check", tiny, "--require-gpu")
    assert refused.returncode == 2
    assert "llamasup_cuda-*.whl or llamasup_vulkan-*.whl" in refused.stderr
