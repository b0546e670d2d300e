"""The CMake variables of a build: ours, and the user's once they are known to have an effect."""

import hashlib
import json
import platform
import re
from collections.abc import Sequence

from llamasup.binary.backend import Backend
from llamasup.binary.pin import Pin
from llamasup.errors import InputError

# Every accelerator that upstream can build. Each is set, since some default to on.
ACCELERATORS = (
    *("CANN", "CUDA", "ET", "HEXAGON", "HIP", "METAL", "MUSA", "OPENCL"),
    *("OPENVINO", "SYCL", "VIRTGPU", "VULKAN", "WEBGPU", "ZDNN", "ZENDNN"),
)

# Upstream reads these, so CMake does not call them unused, but it drops some or all values.
IGNORED = {
    "LLAMA_CUBLAS": "--backend",
    "LLAMA_CUDA": "--backend",
    "LLAMA_METAL": "--backend",
    "LLAMA_SYCL": "--backend",
    "LLAMA_SYCL_F16": "--backend",
    "LLAMA_CANN": "--backend",
    "LLAMA_METAL_EMBED_LIBRARY": "--backend",
    "LLAMA_NATIVE": "-DGGML_NATIVE",
    "LLAMA_RPC": "-DGGML_RPC",
    "LLAMA_CURL": "-DLLAMA_OPENSSL",
    "GGML_ALL_WARNINGS": "-DLLAMA_ALL_WARNINGS",
    "GGML_FATAL_WARNINGS": "-DLLAMA_FATAL_WARNINGS",
}
_INSTRUCTION_SET = re.compile(r"GGML_(SSE42|AVX\w*|BMI2|FMA|F16C|AMX_\w+|CPU_ARM_ARCH)")


def is_on(value: str) -> bool:
    """CMake's idea of truth."""
    return value.upper() not in ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")


def cmake_variables(pin: Pin, backend: Backend, extra: dict[str, str]) -> dict[str, str]:
    """All the variables to configure with. Raises for an extra one that would do nothing."""
    fixed = _fixed(pin, backend)
    defaults = {
        "CMAKE_BUILD_TYPE": "Release",
        "GGML_BLAS": "ON" if platform.system() == "Darwin" else "OFF",  # Apple's Accelerate
        "GGML_RPC": "ON",
        "LLAMA_BUILD_APP": "OFF",
        "LLAMA_BUILD_EXAMPLES": "OFF",
        "LLAMA_BUILD_TESTS": "OFF",
        "LLAMA_OPENSSL": "OFF",  # we download models and terminate TLS ourselves
        "LLAMA_USE_PREBUILT_UI": "OFF",  # it would download an unpinned chat page
    }
    variables = defaults | extra | fixed
    faults = [
        f"-D{name}={value} {fault}"
        for name, value in extra.items()
        if (fault := _fault(name, fixed, variables))
    ]
    if faults:
        raise InputError(*faults)
    return variables


def extra_variables(pin: Pin, backend: Backend, recorded: dict[str, str]) -> dict[str, str]:
    """Pick those of a manifest's variables that we would not have set by ourselves."""
    fixed, usual = _fixed(pin, backend), cmake_variables(pin, backend, {})
    return {
        name: value
        for name, value in recorded.items()
        if name not in fixed and usual.get(name) != value
    }


def recipe_hash(variables: dict[str, str]) -> str:
    """Name the cached result of these variables. Another formula would orphan users' builds."""
    return hashlib.sha256(json.dumps(variables, sort_keys=True).encode()).hexdigest()[:8]


def _fixed(pin: Pin, backend: Backend) -> dict[str, str]:
    """The variables that no user may set."""
    return {
        **{f"GGML_{name}": "ON" if name == backend.name else "OFF" for name in ACCELERATORS},
        "GGML_CPU": "ON",
        # One self-contained file, which can be moved into place at once.
        "BUILD_SHARED_LIBS": "OFF",
        "GGML_BACKEND_DL": "OFF",
        "GGML_METAL_EMBED_LIBRARY": "ON" if backend is Backend.METAL else "OFF",
        # The tree has no history to read these from.
        "LLAMA_BUILD_COMMIT": pin.short_commit,
        "LLAMA_BUILD_NUMBER": "0",
    }


def _fault(name: str, fixed: dict[str, str], variables: dict[str, str]) -> str | None:
    if name in IGNORED:
        return f"is a name that llama.cpp can ignore in silence. Use {IGNORED[name]} instead."
    if name in fixed:
        return "is set by llamasup. Leave it out, and choose the backend with --backend."
    for backend in (*ACCELERATORS, "BLAS", "RPC"):
        switch = f"GGML_{backend}"
        if name.startswith(f"{switch}_") and not is_on(variables[switch]):
            advice = "Check --backend." if switch in fixed else f"Add -D{switch}=ON."
            return f"has no effect, as this is not a {backend} build. {advice}"
    if _INSTRUCTION_SET.fullmatch(name) and is_on(variables.get("GGML_NATIVE", "ON")):
        return "has no effect in a build for this machine's CPU. Add -DGGML_NATIVE=OFF."
    return None


def parse_definitions(arguments: Sequence[str]) -> dict[str, str]:
    """Read `-DNAME=VALUE` arguments; the -D and CMake's `:TYPE` are optional."""
    definitions = {}
    for argument in arguments:
        match = re.fullmatch(r"(?:-D)?(\w+)(?::[A-Z]+)?=(.*)", argument)
        if match is None:
            raise InputError(f"{argument!r} is not a CMake definition. Write -DNAME=VALUE.")
        definitions[match[1]] = match[2]
    return definitions
