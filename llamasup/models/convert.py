"""Our cache of safetensors that were converted to GGUF, once for each revision."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.binary.pin import load_pin
from llamasup.errors import DownloadError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.models import hub_cache
from llamasup.models.converter import UnsupportedError, run_converter
from llamasup.models.gguf import read_header
from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.tools import ToolError

RECORD_FORMAT = 1
_TYPES = ("F32", "F16", "BF16", "Q8_0")


@dataclass(frozen=True)
class Source:
    """The safetensors of one commit. `download` gives their folder, and is called if needed."""

    repository: str
    commit: str
    files: Sequence[str]
    download: Callable[[], Path]


@dataclass(frozen=True)
class Conversion:
    """One revision of a repository, converted to one type."""

    repository: str
    revision: str  # the start of the commit
    quant: str | None  # None if the weights kept their own 16-bit type

    @property
    def outtype(self) -> str:
        """Return the converter's name for the type."""
        return (self.quant or "auto").lower()

    @property
    def model(self) -> Path:
        name = f"{self.revision}-{self.outtype}.gguf"
        return cache_folder() / "converted" / self.repository / name

    @property
    def projector(self) -> Path | None:
        return _projector_file(self) if _projector_file(self).exists() else None

    @property
    def files(self) -> list[Path]:
        """List all that is stored of it."""
        paths = (self.model, _projector_file(self), _record_file(self))
        return [path for path in paths if path.exists()]

    @property
    def is_outdated(self) -> bool:
        """Tell if it lacks a part of the model, which its next use will convert."""
        folders = hub_cache.snapshots(self.repository)
        files = [name for folder in folders for name in hub_cache.files_in(folder)]
        return _lacks_pooler(self) or _lacks_projector(self, files)


def cached_conversions() -> list[Conversion]:
    """List the conversions in our cache, the newest first."""
    root, found = cache_folder() / "converted", []
    pattern = rf"([0-9a-f]{{12}})-(?:auto|({'|'.join(_TYPES).lower()}))"
    for path in filter(Path.is_file, root.rglob("*.gguf")):
        if name := re.fullmatch(pattern, path.stem):
            quant = name[2].upper() if name[2] else None
            found.append(Conversion(str(path.parent.relative_to(root)), name[1], quant))
    return sorted(found, key=lambda one: -one.model.stat().st_mtime)


def convert(source: Source, quant: str | None, projector: bool, listener: Listener) -> Conversion:
    """Convert what the cache lacks of the model and, if it is wanted, of its projector."""
    repository = source.repository
    if quant and quant.upper() not in _TYPES:
        raise InputError(
            f"{repository} has only safetensors, which cannot be converted to {quant}. "
            f"Choose from {', '.join(_TYPES)}, or name a repository of GGUF files."
        )
    conversion = Conversion(repository, source.commit[:12], quant.upper() if quant else None)
    with exclusive(conversion.model, f"converting {repository}", listener):
        if not conversion.model.exists():
            listener(Notice(f"{repository} has no GGUF file, so it is converted now, once"))
            _convert_model(source, conversion, listener)
        elif _lacks_pooler(conversion):
            listener(Notice(f"The cached {repository} lacks its pooler, so it is converted again"))
            _convert_model(source, conversion, listener)
        if projector and _lacks_projector(conversion, source.files):
            listener(Notice(f"The projector of {repository} is converted now, once"))
            _convert_projector(source, conversion, listener)
    if projector and not conversion.projector and _has_processor(source.files):
        text = f"The converter knows no projector for {repository}, so it takes only text"
        listener(Notice(f"{text}; --no-mmproj says that you expect this", Level.WARNING))
    return conversion


def _convert_model(source: Source, conversion: Conversion, listener: Listener) -> None:
    if not shutil.which("git"):  # This comes first, so that nothing is downloaded in vain.
        raise InputError(
            f"Converting {source.repository} needs git, to fetch llama.cpp's converter. "
            "Install git, or name a repository of GGUF files."
        )
    try:
        run_converter(source.download(), conversion.model, _options(conversion), listener)
    except ToolError as error:
        raise DownloadError(
            f"{source.repository} could not be converted; {error}\n"
            "Mend the cause, or name a repository of GGUF files."
        ) from error
    _write_record(conversion)


def _convert_projector(source: Source, conversion: Conversion, listener: Listener) -> None:
    options = [*_options(conversion), "--mmproj"]
    try:
        run_converter(source.download(), _projector_file(conversion), options, listener)
    except UnsupportedError:
        _write_record(conversion, no_projector_in=load_pin().commit)  # A later pin tries again.
    except (ToolError, DownloadError) as error:
        raise DownloadError(
            f"The projector of {source.repository} could not be converted; {error}\n"
            "To serve text only, add --no-mmproj."
        ) from error


def _options(conversion: Conversion) -> list[str]:
    name = conversion.repository.partition("/")[2]
    return ["--outtype", conversion.outtype, "--model-name", name]


def _lacks_pooler(conversion: Conversion) -> bool:
    """Before there were records, BERT classifiers were converted without their pooler."""
    if _read_record(conversion):
        return False
    try:
        header = read_header(conversion.model)
    except InputError:
        return False  # The checks before a launch report this.
    # RoBERTa and DistilBERT share the architecture, but have one token type and no pooler.
    has_pairs = header.count("tokenizer.ggml.token_type_count") == 2
    is_bert = header.architecture == header.text("tokenizer.ggml.model") == "bert"
    return is_bert and has_pairs and header.has_classifier


def _lacks_projector(conversion: Conversion, files: Sequence[str]) -> bool:
    if conversion.projector or not _has_processor(files):
        return False
    return _read_record(conversion).get("no_projector_in") != load_pin().commit


def _has_processor(files: Sequence[str]) -> bool:
    """A model that takes images or audio comes with the settings for preparing them."""
    return any(name.endswith("processor_config.json") for name in files)


def _projector_file(conversion: Conversion) -> Path:
    return conversion.model.with_name(f"mmproj-{conversion.model.name}")


def _record_file(conversion: Conversion) -> Path:
    return conversion.model.with_suffix(".json")


def _write_record(conversion: Conversion, **facts: str) -> None:
    _record_file(conversion).write_text(json.dumps({"format": RECORD_FORMAT, **facts}))


def _read_record(conversion: Conversion) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError):
        record = json.loads(_record_file(conversion).read_text())
        if isinstance(record, dict) and record.get("format") == RECORD_FORMAT:
            return record
    return {}
