"""Converting safetensors to GGUF with the pin's own converter, once for each revision."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.pin import Pin, load_pin
from llamasup.binary.source import prepare_source
from llamasup.errors import DownloadError, InputError
from llamasup.events import Listener, Notice, Progress
from llamasup.models import hub_cache
from llamasup.models.gguf import read_header
from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.tools import ToolError, helper_environment, run_tool

_TYPES = ("f32", "f16", "bf16", "q8_0")
_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


@dataclass(frozen=True)
class Conversion:
    """One revision of a repository, converted to one type."""

    repository: str
    revision: str  # the start of the commit
    quant: str | None  # None if the weights kept their own 16-bit type

    @property
    def model(self) -> Path:
        name = f"{self.revision}-{(self.quant or 'auto').lower()}.gguf"
        return cache_folder() / "converted" / self.repository / name

    @property
    def projector(self) -> Path | None:
        return self._projector if self._projector.exists() else None

    @property
    def files(self) -> list[Path]:
        """List all that is stored of it."""
        return [path for path in (self.model, self._projector, self._record) if path.exists()]

    @property
    def is_outdated(self) -> bool:
        """Tell if it lacks a part of the model, which its next use will convert."""
        if self._record.exists():
            return False
        snapshots = hub_cache.snapshots(self.repository)
        has_encoder = any(any(one.glob("*processor_config.json")) for one in snapshots)
        return has_encoder or _is_bert_classifier(self.model)

    @property
    def _projector(self) -> Path:
        return self.model.with_name(f"mmproj-{self.model.name}")

    @property
    def _record(self) -> Path:
        return self.model.with_suffix(".json")


def cached_conversions() -> list[Conversion]:
    """List the conversions in our cache, the newest first."""
    root, found = cache_folder() / "converted", []
    for path in root.rglob("*.gguf"):
        if name := re.fullmatch(rf"([0-9a-f]{{12}})-(?:auto|({'|'.join(_TYPES)}))", path.stem):
            quant = name[2].upper() if name[2] else None
            found.append(Conversion(str(path.parent.relative_to(root)), name[1], quant))
    return sorted(found, key=lambda one: -one.model.stat().st_mtime)


def _is_bert_classifier(model: Path) -> bool:
    try:
        header = read_header(model)
    except InputError:
        return False
    is_bert = header.architecture == header.text("tokenizer.ggml.model") == "bert"
    return is_bert and header.has_classifier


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
