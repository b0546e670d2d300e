"""Vulkan, with folders for the PCI bus and the SDK. tests/backends has a real build."""

import json
import platform
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from llamasup.binary import backend, build, vulkan
from llamasup.binary.backend import Backend, choose_backend
from llamasup.binary.devices import Device, with_its_type
from llamasup.binary.pin import load_pin
from llamasup.binary.probe import Devices
from llamasup.binary.recipe import cmake_variables
from llamasup.binary.verify import Evidence, differences
from llamasup.errors import BuildError, InputError
from llamasup.events import Cause, Level, WorkerLine
from llamasup.integrations.systemd.sandbox_paths import _vulkan_drivers
from llamasup.integrations.systemd.variables import carried_variables
from llamasup.options.model import Options
from llamasup.options.settings import HOST, Settings
from llamasup.placement import Placement
from llamasup.plan.checks.devices import Offload, choose_offload
from llamasup.plan.memory.needs import needs_of
from llamasup.supervisor.worker.diagnosis import diagnose, diagnose_compute_errors
from llamasup.supervisor.worker.health import COMPUTE_ERROR
from llamasup.system import machine
from llamasup.system.vulkan import DeviceType, VulkanDevice, list_devices

PIN = load_pin()
GIB = 1 << 30
AMD, INTEL, NVIDIA = ({"vendor": vendor} for vendor in ("0x1002", "0x8086", "0x10de"))
CARD = VulkanDevice("Radeon RX 7900", DeviceType.DISCRETE, True)
INTEGRATED = VulkanDevice("Radeon 780M", DeviceType.INTEGRATED, True)
LAVAPIPE = VulkanDevice("llvmpipe", DeviceType.SOFTWARE, True)
CORE_HEADER = "include/vulkan/vulkan_core.h"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """It runs Linux, and has no GPU, no program and nothing of Vulkan."""
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(backend, "_PCI_DEVICES", tmp_path / "bus")
    monkeypatch.setattr(vulkan, "SYSTEM", (tmp_path / "usr",))
    monkeypatch.setattr(vulkan, "RENDER_NODES", tmp_path / "dri")
    monkeypatch.setattr("llamasup.system.vulkan.list_devices", lambda *_: [])
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    backend.gpu_maker.cache_clear()
    yield
    backend.gpu_maker.cache_clear()


@pytest.fixture
def plug_in(tmp_path):
    def add(*adapters):
        for slot, adapter in enumerate(adapters):
            write(tmp_path / "bus" / f"slot{slot}", {"class": "0x030000"} | adapter)

    return add


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    files = {
        "bin/glslc": "#!/bin/sh",
        "include/vulkan/vulkan.hpp": "",
        CORE_HEADER: f"#define VK_HEADER_VERSION {vulkan.OLDEST_HEADERS}",
        "share/cmake/SPIRV-Headers/SPIRV-HeadersConfig.cmake": "",
        "lib/libvulkan.so.1": "",
    }
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "sdk"))
    return write(tmp_path / "sdk", files)


@pytest.fixture
def compiled(monkeypatch):
    """The backends that builds went on to compile."""
    backends = []
    monkeypatch.setattr(build, "_compile", lambda pin, request, one, *_: backends.append(one))
    return backends


@pytest.mark.parametrize(
    ("adapters", "chosen"),
    [
        ([], Backend.CPU),
        ([AMD], Backend.VULKAN),
        ([INTEL], Backend.VULKAN),
        ([INTEL, NVIDIA], Backend.CUDA),
        ([INTEL | {"class": "0x020000"}], Backend.CPU),  # a network card
        ([AMD | {"device": "0x515e"}, {"vendor": "0x1a03"}], Backend.CPU),  # servers' consoles
    ],
)
def test_auto_goes_by_the_bus(plug_in, adapters, chosen):
    plug_in(*adapters)
    assert choose_backend(Backend.AUTO) is chosen


def test_vulkan_is_refused_on_macos(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(InputError, match="--backend metal"):
        choose_backend(Backend.VULKAN)


@pytest.mark.parametrize(
    ("installer", "command"),
    [
        ("apt", "Run `sudo apt install glslc libvulkan-dev spirv-headers libvulkan1`"),
        ("pacman", "Run `sudo pacman -S shaderc vulkan-headers spirv-headers vulkan-icd-loader`"),
        ("zypper", "Run the like of `sudo apt install glslc"),
    ],
)
def test_every_missing_part_is_named_before_compiling(tmp_path, compiled, installer, command):
    write(tmp_path / "usr/bin", {installer: ""})
    with pytest.raises(BuildError) as caught:
        build.build(PIN, build.BuildRequest(Backend.VULKAN), print)
    parts = "glslc, the Vulkan headers, the SPIR-V headers, the Vulkan loader."
    assert parts in str(caught.value) and command in str(caught.value)
    assert compiled == []


def test_old_headers_and_a_broken_compiler_are_named_together(sdk):
    write(sdk, {CORE_HEADER: "#define VK_HEADER_VERSION 239", "bin/glslc": "#!/bin/sh\nexit 1"})
    with pytest.raises(BuildError, match=r"release 239, .* 1\.3\.272 .*glslc does not work"):
        vulkan.find_sdk()


def test_an_sdk_that_is_not_there_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "gone"))
    with pytest.raises(BuildError, match=r"VULKAN_SDK names .*gone"):
        vulkan.find_sdk()


def test_the_sdks_loader_is_used_only_if_the_system_has_none(sdk, tmp_path):
    assert vulkan.find_sdk().variables()["CMAKE_INSTALL_RPATH"] == str(sdk / "lib")
    write(tmp_path / "usr", {"lib64/libvulkan.so.1": ""})
    found = vulkan.find_sdk()
    assert found.library_folders == []
    assert found.paths["Vulkan_INCLUDE_DIR"] == sdk / "include"


def test_a_cmake_variable_names_a_part_and_is_checked(sdk, tmp_path):
    own = {"Vulkan_LIBRARY": str(tmp_path / "own/libvulkan.so")}
    with pytest.raises(BuildError, match="lacks the Vulkan loader"):
        vulkan.find_sdk(own)
    write(tmp_path, {"own/libvulkan.so": ""})
    assert own.items() <= vulkan.find_sdk(own).variables().items()


@pytest.mark.parametrize(
    ("asked", "devices", "built", "cause"),
    [
        (Backend.AUTO, [LAVAPIPE, INTEGRATED], Backend.VULKAN, None),
        (Backend.AUTO, [], Backend.CPU, "Vulkan finds no GPU."),
        (Backend.AUTO, [LAVAPIPE], Backend.CPU, "only llvmpipe. A software device"),
        (Backend.AUTO, [replace(LAVAPIPE, is_supported=False)], Backend.CPU, "finds no GPU"),
        (Backend.AUTO, [replace(CARD, is_supported=False)], Backend.CPU, "lacks Vulkan 1.2"),
        (Backend.VULKAN, [], Backend.VULKAN, None),
    ],
)
def test_only_auto_needs_a_gpu(
    plug_in, sdk, compiled, events, monkeypatch, asked, devices, built, cause
):
    plug_in(AMD)
    monkeypatch.setattr("llamasup.system.vulkan.list_devices", lambda *_: devices)
    build.build(PIN, build.BuildRequest(asked), events.append)
    assert compiled == [built]
    assert [cause in event.text for event in events] == [True] * bool(cause)


def test_auto_without_the_tools_builds_for_the_cpu_and_warns(plug_in, compiled, events):
    plug_in(INTEL)
    assert build.build(PIN, build.BuildRequest(), events.append).parent.name.startswith("cpu-")
    (warning,) = events
    assert (compiled, warning.level) == ([Backend.CPU], Level.WARNING)
    for words in ("Intel GPU goes unused", "glslc", "mesa-vulkan-drivers", "--backend vulkan"):
        assert words in warning.text


def test_a_gpu_that_is_out_of_reach_is_told_from_a_missing_driver(tmp_path):
    assert "a container needs `--device" in vulkan.driver_fault([])[1]
    (tmp_path / "dri").mkdir()
    (tmp_path / "dri/renderD128").symlink_to("nothing")  # Even root cannot open this.
    assert "usermod -aG render" in vulkan.driver_fault([LAVAPIPE])[1]


def test_a_broken_loader_lists_no_device(sdk):
    assert list_devices({}, [str(sdk / "lib")]) == []


def test_verification_needs_vulkans_code_and_no_device():
    def found(claimed, *gpus, has_vulkan):
        variables = cmake_variables(PIN, claimed, {})
        cache = variables | {"GGML_AVAILABLE_BACKENDS": f"ggml-{claimed}"}
        devices = Devices(tuple(Device(name, "", name) for name in gpus), bool(gpus), "")
        evidence = Evidence(cache, PIN.short_commit, devices, False, has_vulkan)
        return differences(claimed, variables, evidence)

    assert found(Backend.VULKAN, has_vulkan=True) == []
    assert found(Backend.VULKAN, "Vulkan0", has_vulkan=True) == []
    assert found(Backend.VULKAN, "CUDA0", has_vulkan=True) == ["the binary lists the device CUDA0"]
    assert "Vulkan's code is not in the binary" in found(Backend.VULKAN, has_vulkan=False)
    assert found(Backend.CPU, has_vulkan=True) == ["Vulkan's code is in the binary"]


def listed(device, name="Vulkan0"):
    gpu = Device(name, device.name, name, total=16 * GIB, free=15 * GIB, bus_id="slot0")
    return with_its_type(gpu, [CARD, INTEGRATED, LAVAPIPE])


@pytest.mark.parametrize(
    ("device", "set_aside", "free", "on_host"),
    [(CARD, 16, 15, 1), (LAVAPIPE, 0, 4, 4), (INTEGRATED, 2, 6, 4), (INTEGRATED, 12, 15, 1)],
)
def test_shared_memory_counts_against_the_host(
    plug_in, monkeypatch, device, set_aside, free, on_host
):
    plug_in(AMD | {"mem_info_vram_total": set_aside * GIB})
    monkeypatch.setattr(machine, "available_memory", lambda: 4 * GIB)
    gpu = listed(device)
    assert (gpu.type, gpu.free) == (device.type, free * GIB)
    spec = SimpleNamespace(options=Options(), offload=Offload((gpu,)))
    placement = Placement({"Vulkan0": 3 * GIB, HOST: GIB}, {}, 0, 1, True)
    assert needs_of(spec, placement) == {"Vulkan0": 3 * GIB, HOST: on_host * GIB}


@pytest.mark.parametrize(
    ("devices", "options", "used"),
    [
        ([INTEGRATED], {}, [INTEGRATED]),
        ([INTEGRATED, CARD], {}, [CARD]),
        ([INTEGRATED, CARD], {"device": ("Vulkan0",)}, [INTEGRATED]),
        ([INTEGRATED, CARD], {"mmproj_device": "Vulkan0"}, [INTEGRATED, CARD]),
        ([LAVAPIPE], {}, [LAVAPIPE]),
    ],
)
def test_an_integrated_gpu_gives_way_and_a_software_device_is_named(devices, options, used):
    gpus = tuple(
        replace(listed(device, f"Vulkan{index}"), bus_id=f"0000:0{index}:00.0")
        for index, device in enumerate(devices)
    )
    binary = SimpleNamespace(devices=Devices(gpus, True, ""), extras=())
    offload = choose_offload(Options(**options), binary, Settings())
    assert [gpu.description for gpu in offload.gpus] == [device.name for device in used]
    assert ("is a software device" in str(offload.warning)) == (LAVAPIPE in used)


def test_a_card_that_two_backends_list_is_counted_once():
    places = {"CUDA0": "0000:01:00.0", "Vulkan0": "0000:01:00.0", "Vulkan1": "0000:02:00.0"}
    gpus = tuple(Device(name, "a card", name, bus_id=place) for name, place in places.items())
    binary = SimpleNamespace(devices=Devices(gpus, True, ""), extras=(Backend.CUDA, Backend.VULKAN))
    offload = choose_offload(Options(), binary, Settings())
    assert ([gpu.name for gpu in offload.gpus], offload.warning) == (["CUDA0", "Vulkan1"], None)


@pytest.mark.parametrize(
    ("text", "level", "words", "kind"),
    [
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "ERROR", "memory", "OUT_OF_MEMORY"),
        ("vk::Device::allocateMemory: ErrorOutOfHostMemory", "ERROR", "memory", "OUT_OF_MEMORY"),
        ("radv/amdgpu: Not enough memory for command submission.", "INFO", "mem", "OUT_OF_MEMORY"),
        ("ggml_vulkan: device lost on Vulkan0", "ERROR", "lost its GPU", "CRASH"),
        ("decode() failed: vk::Queue::submit: ErrorDeviceLost", "ERROR", "lost its GPU", "CRASH"),
    ],
)
def test_a_failure_is_explained_whether_or_not_the_worker_lives(text, level, words, kind):
    harmless = WorkerLine("WARNING: failed to allocate 512.00 MB of pinned memory", Level.INFO)
    log = [harmless, WorkerLine(text, Level[level])]
    for found in (diagnose(-signal.SIGABRT, log, False, True), diagnose_compute_errors(log)):
        assert words in found.cause
        assert (found.kind, found.is_lasting) == (Cause[kind], False)


def test_vulkans_error_is_recognised_but_not_where_another_error_quotes_it():
    error = "decode() failed: vk::Queue::submit: ErrorDeviceLost"
    assert COMPUTE_ERROR.match(error)
    assert not COMPUTE_ERROR.match(f'Failed to parse input at pos 0: "{error}"')


def test_the_unit_carries_the_drivers_variables_and_no_lookalike(monkeypatch):
    names = {"VK_DRIVER_FILES", "VK_LOADER_DRIVERS_SELECT", "GGML_VK_VISIBLE_DEVICES"}
    names |= {"MESA_VK_DEVICE_SELECT", "RADV_PERFTEST", "DRI_PRIME"}
    given = names | {"VK_ACCESS_TOKEN", "VULKAN_SDK", "MESA_SHADER_CACHE_DIR"}
    for name in given:
        monkeypatch.setenv(name, "1")
    assert given & {*carried_variables(print, for_user=False)} == names
    assert given & {*carried_variables(print, for_user=True)} == names | {"MESA_SHADER_CACHE_DIR"}


def test_the_sandbox_is_shown_the_drivers_that_exist(tmp_path):
    libraries = {"near": "../lib/driver.so", "bare": "driver.so", "stale": "../gone/driver.so"}
    files = {
        f"icd/{name}.json": json.dumps({"ICD": {"library_path": path}})
        for name, path in libraries.items()
    }
    files |= {"lib/driver.so": "", "damaged.json": "{"}
    write(tmp_path, files)
    named = f"{tmp_path}/icd::{tmp_path}/damaged.json:{tmp_path}/gone/driver.json"
    assert {*_vulkan_drivers({"VK_DRIVER_FILES": named})} == {tmp_path / name for name in files}
