"""Where the model will run. The CPU is never a silent fallback."""

from dataclasses import dataclass

from llamasup.binary.backend import gpu_maker
from llamasup.binary.devices import Device
from llamasup.binary.locate import Binary
from llamasup.errors import Fault, InputError, ServerError, quoted
from llamasup.options.model import Options, flag_name, given
from llamasup.options.settings import Settings

# These options name devices, which llama-server's parser refuses unless it sees them.
NAME_DEVICES = (
    *("device", "spec_draft_device", "mmproj_device"),
    *("override_tensor", "spec_draft_override_tensor"),
)
_USE_A_GPU = ("n_gpu_layers", "spec_draft_ngl", "tensor_split", "main_gpu", "moe_cache_mib")
_NO_REQUEST = (None, 0, -1, "auto")


@dataclass(frozen=True)
class Offload:
    gpus: tuple[Device, ...] = ()  # the local ones that the model may use
    required: bool = False  # a load that leaves every device empty has failed
    warning: str | None = None
    uses_rpc: bool = False

    @property
    def uses_a_device(self) -> bool:
        return bool(self.gpus) or self.uses_rpc


def idle_gpu(binary: Binary) -> str | None:
    """Say that a CPU build leaves this machine's GPU unused, and how to get another."""
    if binary.is_gpu_build or binary.devices.gpus or not (maker := gpu_maker()):
        return None
    backend = {"NVIDIA": "cuda", "Apple": "metal"}.get(maker)
    other = (
        f"Run `llamasup build --backend {backend}`" if backend else "Give --server a Vulkan build"
    )
    return f"This is a CPU build, so this machine's {maker} GPU goes unused. {other} to use it."


def choose_offload(options: Options, binary: Binary, settings: Settings) -> Offload:
    """Choose the GPUs that the model may use.

    Raises InputError if a CPU build is asked for a GPU, and ServerError if a GPU build finds none.
    """
    devices, allow_cpu = binary.devices, settings.allow_cpu
    requests = _gpu_requests(options)
    if allow_cpu and settings.require_gpu:
        text = "--require-gpu and --allow-cpu contradict each other. Leave one of them out."
        raise InputError(Fault(text, "require_gpu", "allow_cpu"))
    model_on_cpu = options.n_gpu_layers == 0 or options.device == ("none",)
    draft_device = options.spec_draft_device or options.device
    draft_on_gpu = "spec_draft_ngl" in requests and draft_device != ("none",)
    if model_on_cpu and (devices.gpus or not draft_on_gpu):
        return Offload()
    if devices.gpus or options.rpc:
        gpus = tuple(gpu for gpu in devices.gpus if gpu.name in (options.device or [gpu.name]))
        return Offload(gpus, required=not allow_cpu, uses_rpc=bool(options.rpc))
    asked = " and ".join([*map(flag_name, requests), *["--require-gpu"] * settings.require_gpu])
    if not (binary.is_gpu_build or asked):
        return Offload(warning=None if allow_cpu else idle_gpu(binary))
    instead = "leave --require-gpu out" if settings.require_gpu else "add --allow-cpu"
    if allow_cpu:
        return Offload(warning="There is no GPU to use, so the model runs on the CPU.")
    if binary.is_gpu_build:
        # This is no InputError: under a service manager, the driver may simply not be up yet.
        said = f"\n{quoted(devices.output.splitlines()[-5:])}" if devices.output else ""
        if "driver is a stub library" in devices.output:
            said = " NVIDIA's driver (libcuda.so.1) is not installed."
        raise ServerError(
            f"This llama-server is a GPU build, but it finds no device.{said}\n"
            f"Check the driver and CUDA_VISIBLE_DEVICES, or {instead} to run on the CPU."
        )
    text = (
        f"{asked} asks for a GPU, but this llama-server is a CPU build. Build one that has it "
        f"(`llamasup build --backend cuda` or `metal`), or {instead} to run on the CPU."
    )
    raise InputError(Fault(text, *requests, "require_gpu", "allow_cpu"))


def _gpu_requests(options: Options) -> list[str]:
    fields = given(options)
    return [field for field in _USE_A_GPU if fields.get(field) not in _NO_REQUEST]
