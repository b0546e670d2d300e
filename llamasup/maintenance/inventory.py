"""What `llamasup list` tells of each model on this machine."""

import asyncio
import dataclasses
from dataclasses import dataclass

from llamasup.binary.locate import describe, find_server
from llamasup.errors import InputError, ServerError
from llamasup.events import Listener, Notice
from llamasup.models import store
from llamasup.models.found import FoundModel
from llamasup.models.gguf import read_header
from llamasup.models.summary import summarize
from llamasup.options.model import Options
from llamasup.options.settings import Settings
from llamasup.plan.kinds import Kind, kind_of, suited_to_its_kind
from llamasup.plan.memory.dry_run import DryRuns, NoDryRun
from llamasup.plan.worker_spec import WorkerSpec, make_spec

TRIAL_CONTEXT = 512


@dataclass
class Listed:
    name: str
    source: str
    size: int  # of all its files, in bytes
    path: str
    projector: str | None
    warnings: tuple[str, ...]
    fault: str | None
    kind: Kind | None = None
    quantization: str | None = None
    loads: bool | None = None  # None if no llama-server could tell


def inventory(settings: Settings, listener: Listener) -> list[Listed]:
    """Describe each model, and have llama-server try it without loading its weights."""
    server = find_server(settings.server)
    binary = describe(server[0]) if server else None
    rows, trials = [], []
    for source, model in store.stored_models():
        rows.append(row := _row(source, model))
        if row.fault:
            continue
        try:
            options = _options(model)
            row.kind = kind_of(suited_to_its_kind(options, read_header(model.path)))
            row.quantization = summarize(model.path, 0, "f16", "f16").quantization
            if binary:
                trials.append((row, make_spec(options, binary, settings, lambda _: None)))
        except InputError as error:
            row.loads, row.fault = False, str(error)
    asyncio.run(_try_all(trials))
    if any(row.loads is None for row in rows):
        text = "Whether llama.cpp can load them was not checked. That needs `llamasup build`."
        listener(Notice(text))
    return rows


def _row(source: store.Source, model: FoundModel) -> Listed:
    projector = str(model.projector) if model.projector else None
    row = Listed(
        model.name, source.label, model.size, str(model.path), projector, model.warnings, None
    )
    return dataclasses.replace(row, loads=False, fault=model.fault) if model.fault else row


def _options(model: FoundModel) -> Options:
    """Stay off the GPUs, whose memory a running server has counted on."""
    return Options(
        model=model.path,
        mmproj=model.projector,
        mmproj_offload=False if model.projector else None,
        lora=model.adapters or None,
        device=("none",),
        ctx_size=TRIAL_CONTEXT,
    )


async def _try_all(trials: list[tuple[Listed, WorkerSpec]]) -> None:
    dry_runs = DryRuns()

    async def attempt(row: Listed, spec: WorkerSpec) -> None:
        try:
            await dry_runs.whole(spec)
            row.loads = True
        except NoDryRun:
            pass
        except ServerError as error:
            row.loads, row.fault = False, f"llama.cpp cannot load it: {error}"

    await asyncio.gather(*(attempt(*trial) for trial in trials))
