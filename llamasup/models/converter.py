"""Running the pin's convert_hf_to_gguf.py, in an environment of its own."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from llamasup.binary.pin import Pin, load_pin
from llamasup.binary.source import prepare_source
from llamasup.events import Listener, Progress
from llamasup.system.tools import ToolError, helper_environment, run_tool

_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


class UnsupportedError(ToolError):
    """The converter does not know the architecture."""


def run_converter(folder: Path, target: Path, options: Sequence[str], listener: Listener) -> None:
    """Convert the weights in `folder`. `target` appears only once it is whole."""
    is_unsupported = False

    def read(line: str) -> None:
        nonlocal is_unsupported
        is_unsupported |= bool(re.search(r"hf-to-gguf:Model \S+ is not supported$", line))
        if written := re.match(r"Writing: +(\d+)%", line):
            listener(Progress("Converting", int(written[1]) / 100))

    pin, partial = load_pin(), target.with_suffix(".partial")
    script = prepare_source(pin, listener) / "convert_hf_to_gguf.py"
    python = helper_environment("converter", _installs(pin), listener) / "python"
    try:
        run_tool(
            [python, script, folder, "--outfile", partial, *options],
            # Offline, because some tokenizers would fetch and run code from the hub.
            variables={"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            on_line=read,
        )
        partial.rename(target)
    except ToolError as error:
        if is_unsupported:
            raise UnsupportedError(str(error)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _installs(pin: Pin) -> list[list[str]]:
    torch = f"torch=={pin.converter_torch}"
    everything = [torch, *pin.converter_requirements]
    if sys.platform != "linux":
        return [everything]
    # Linux's default torch brings 3 GB of CUDA. The other index is asked for torch alone.
    cpu_torch = [f"{torch}+cpu", "--no-deps", "--retries=1", "--extra-index-url", _CPU_TORCH_INDEX]
    return [cpu_torch, everything]
