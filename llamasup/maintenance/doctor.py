"""Examining this machine and its llama-server. Nothing is built, fetched or changed."""

from collections.abc import Iterator
from pathlib import Path

from llamasup.binary.backend import Backend, choose_backend, gpu_maker
from llamasup.binary.build import BuildRequest
from llamasup.binary.chat_page import find_chat_page
from llamasup.binary.cuda import find_toolkit
from llamasup.binary.locate import Binary, describe, find_server, remark_on
from llamasup.binary.manifest import read_manifest
from llamasup.binary.pin import load_pin
from llamasup.binary.toolchain import ToolchainError, compilers, program_version
from llamasup.binary.upgrade import OutdatedBuild, command_for, outdated_build
from llamasup.binary.vulkan import find_sdk
from llamasup.binary.wheel import is_from_a_wheel, wheel_server
from llamasup.errors import InputError, LlamasupError
from llamasup.options.model import Options
from llamasup.options.settings import Settings
from llamasup.plan.access import check_access
from llamasup.plan.checks.devices import software_device
from llamasup.plan.checks.launch import Finding, Severity, limits, stray_inputs
from llamasup.plan.checks.unused_gpus import idle_backends, idle_gpu, why_no_device
from llamasup.system.vulkan import DeviceType

_USE_THE_PIN = "Run `llamasup build`, and leave --server and LLAMASUP_SERVER unset."


def examine(named: Path | None) -> list[Finding]:
    try:
        outdated = None if find_server(named) else outdated_build(load_pin())
        repeated = outdated.request() if outdated else None
        binary, findings = (None, [_rebuild(outdated)]) if outdated else _server(named)
    except LlamasupError as error:
        fix = None if wheel_server() else _USE_THE_PIN  # A wheel's errors have their own advice.
        binary, repeated = None, None
        findings = [Finding("server", Severity.PROBLEM, str(error), fix)]
    uses_a_wheel = is_from_a_wheel(binary.path) if binary else wheel_server()
    if repeated or not uses_a_wheel:
        # A missing build tool is only a warning if there is already a server to run.
        lacking = Severity.WARNING if binary else Severity.PROBLEM
        gpu = _toolkit(repeated) if repeated else _gpu(choose_backend(Backend.AUTO), lacking)
        findings += [*_build_tools(lacking), gpu]
    findings.append(_chat_page())
    if binary:
        findings += [_devices(binary), _provenance(binary)]
        findings += [
            Finding("limits", Severity.WARNING, text, _USE_THE_PIN) for text in limits(binary)
        ]
    clean = Finding("environment", Severity.OK, "No stray variables or config files.")
    fix = "Correct or unset the variable."
    keys = [
        Finding("environment", Severity.PROBLEM, text, fix)
        for text in check_access(Options(), Settings())[1]
    ]
    return findings + ([*keys, *stray_inputs(binary)] or [clean])


def _server(named: Path | None) -> tuple[Binary | None, list[Finding]]:
    if found := find_server(named):
        path, origin = found
        findings = [Finding("server", Severity.OK, f"{path}, {origin}.")]
        if wheel_server() and (remark := remark_on(path, origin)):
            findings.append(Finding("server", Severity.WARNING, f"{remark}."))
        return describe(path), findings
    text = "There is none yet; the first `llamasup run` builds the pin."
    return None, [Finding("server", Severity.NOTE, text, "Run `llamasup build` to do that now.")]


def _rebuild(outdated: OutdatedBuild) -> Finding:
    text = "Your last build has another pin or other patches; the next `llamasup run` repeats it."
    fix = f"Run `{command_for(outdated.request())}` to do that now.{outdated.way_out}"
    return Finding("server", Severity.NOTE, text, fix)


def _toolkit(repeated: BuildRequest) -> Finding:
    """A build that is repeated has no other backend to fall back on."""
    try:
        if repeated.backend is Backend.CUDA:
            find_toolkit(repeated.cuda_toolkit, repeated.cmake)
        elif repeated.backend is Backend.VULKAN:
            find_sdk(repeated.cmake)
    except ToolchainError as error:
        return Finding("gpu", Severity.PROBLEM, error.cause, error.fix)
    except InputError as error:
        return Finding("gpu", Severity.PROBLEM, str(error))
    return Finding("gpu", Severity.OK, f"The next build is for {repeated.backend.name}, as before.")


def _build_tools(lacking: Severity) -> Iterator[Finding]:
    for program in (*compilers(), "git"):
        try:
            yield Finding("tools", Severity.OK, program_version(program))
        except ToolchainError as error:
            yield Finding("tools", lacking, error.cause, error.fix)


def _gpu(backend: Backend, lacking: Severity) -> Finding:
    if backend is Backend.CUDA:
        try:
            return Finding(
                "gpu", Severity.OK, f"An NVIDIA GPU, and the toolkit in {find_toolkit(()).root}."
            )
        except ToolchainError as error:
            return Finding("gpu", lacking, error.cause, error.fix)
    if backend is Backend.VULKAN:
        try:
            find_sdk(needs_a_gpu=True)
        except ToolchainError as error:
            # This is never a problem, since `auto` then builds for the CPU.
            text = f"An {gpu_maker()} GPU, but `auto` builds for the CPU. {error.cause}"
            return Finding("gpu", Severity.WARNING, text, error.fix)
        text = f"An {gpu_maker()} GPU, with its Vulkan driver and all that a Vulkan build needs."
        return Finding("gpu", Severity.OK, text)
    found = "Apple silicon" if backend is Backend.METAL else "No NVIDIA, AMD or Intel GPU"
    return Finding("gpu", Severity.OK, f"{found}, so builds are for {backend.name}.")


def _chat_page() -> Finding:
    page = find_chat_page(load_pin())
    text = f"It is in {page}." if page else "There is none; `llamasup build --chat-page` makes it."
    return Finding("chat page", Severity.OK, text)


def _devices(binary: Binary) -> Finding:
    if gpus := binary.devices.gpus:
        notes = {DeviceType.INTEGRATED: ", integrated"}
        listed = (f"{gpu.name} ({gpu.description}{notes.get(gpu.type, '')})" for gpu in gpus)
        seen = f"The server sees {', '.join(listed)}."
        if warning := idle_backends(binary) or software_device(gpus):
            return Finding("devices", Severity.WARNING, f"{seen} {warning}")
        return Finding("devices", Severity.OK, seen)
    if binary.is_gpu_build:
        cause, fix = why_no_device(binary)
        text = f"It is a GPU build, but sees no device. {cause.rstrip()}"
        return Finding("devices", Severity.PROBLEM, text, f"{fix} Or run with --allow-cpu.")
    if warning := idle_gpu(binary):
        return Finding("devices", Severity.WARNING, warning)
    return Finding("devices", Severity.OK, "It is a CPU build.")


def _provenance(binary: Binary) -> Finding:
    pin, manifest = load_pin(), binary.manifest
    wanted = f"llama.cpp {pin.version} ({pin.short_commit})"
    if manifest is None and read_manifest(binary.path):
        text = "It has changed since it was built."
    elif manifest is None:
        text = f"It has no manifest, so it is not our patched {wanted}."
    elif manifest.commit != pin.commit:
        text = f"It was built from commit {manifest.commit[:7]}, not from {wanted}."
    elif manifest.patches != pin.patch_hashes:
        text = f"It is {wanted}, but with other patches than ours."
    else:
        return Finding("pin", Severity.OK, f"It is {wanted}, with all {len(pin.patches)} patches.")
    return Finding("pin", Severity.WARNING, text, _USE_THE_PIN)
