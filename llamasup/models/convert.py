"""Converting safetensors to GGUF with the pin's own converter, once for each revision."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from llamasup.binary.pin import Pin, load_pin
from llamasup.binary.source import prepare_source
from llamasup.errors import DownloadError, InputError
from llamasup.events import Listener, Notice, Progress
from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.tools import ToolError, helper_environment, run_tool

_TYPES = ("f32", "f16", "bf16", "q8_0")
_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def _conversion_type(repository: str, quant: str | None) -> str:
    """The converter's name for QUANT. Without one, it keeps the weights' own 16-bit type."""
    if quant is None:
        return "auto"
    if quant.lower() not in _TYPES:
        raise InputError(
            f"{repository} has only safetensors, which cannot be converted to {quant}. "
            f"Choose from {', '.join(_TYPES).upper()}, or name a repository of GGUF files."
        )
    return quant.lower()


def convert(
    repository: str,
    revision: str,
    quant: str | None,
    download: Callable[[], Path],
    listener: Listener,
) -> Path:
    """The converted file. `download` gives the source's folder, and is called only if needed."""
    kind = _conversion_type(repository, quant)
    target = cache_folder() / "converted" / repository / f"{revision[:12]}-{kind}.gguf"
    with exclusive(target, f"converting {repository}", listener):
        if not target.exists():
            listener(Notice(f"{repository} has no GGUF file, so it is converted now, once"))
            partial = target.with_suffix(".partial")
            try:
                name = repository.partition("/")[2]
                arguments: list[str | Path] = [download(), "--outfile", partial, "--outtype", kind]
                _run_converter(load_pin(), [*arguments, "--model-name", name], listener)
                partial.rename(target)
            except ToolError as error:
                raise DownloadError(
                    f"{repository} could not be converted; {error}\n"
                    "Mend the cause, or name a repository of GGUF files."
                ) from error
            finally:
                partial.unlink(missing_ok=True)
    return target


def _run_converter(pin: Pin, arguments: list[str | Path], listener: Listener) -> None:
    def report(line: str) -> None:
        if written := re.match(r"Writing: +(\d+)%", line):
            listener(Progress("Converting", int(written[1]) / 100))

    script = prepare_source(pin, listener) / "convert_hf_to_gguf.py"
    python = helper_environment("converter", _installs(pin), listener) / "python"
    run_tool(
        [python, script, *arguments],
        # Offline, because some tokenizers would fetch and run code from the hub.
        variables={"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"},
        on_line=report,
    )


def _installs(pin: Pin) -> list[list[str]]:
    torch = f"torch=={pin.converter_torch}"
    everything = [torch, *pin.converter_requirements]
    if sys.platform != "linux":
        return [everything]
    # Linux's default torch brings 3 GB of CUDA. The other index is asked for torch alone.
    cpu_torch = [f"{torch}+cpu", "--no-deps", "--retries=1", "--extra-index-url", _CPU_TORCH_INDEX]
    return [cpu_torch, everything]
