"""Whether a second worker fits beside the first."""

from pathlib import Path

from llamasup import machine
from llamasup.checks.plan import Plan
from llamasup.models.summary import summarize

MARGIN_BYTES = 256 << 20  # for the process itself, and for the estimate's error


def fits_beside(new: Plan, old: Plan) -> bool:
    needed = _memory(new) + MARGIN_BYTES
    if new.placement.gpus:  # what they have free was read just now, with the old one loaded
        return needed <= sum(gpu.free for gpu in new.placement.gpus)
    if new.model != old.model:  # mapped weights count as available, but the old ones are in use
        needed += old.model.stat().st_size if old.model.exists() else 0
    return needed <= machine.available_memory()


def _memory(plan: Plan) -> int:
    options = plan.options
    kinds = options.cache_type_k or "f16", options.cache_type_v or "f16"
    total = options.mmproj.stat().st_size if options.mmproj else 0
    for model in (plan.model, options.spec_draft_model):
        if isinstance(model, Path):
            summary = summarize(model, options.ctx_size or 0, *kinds)
            total += summary.memory.total if summary.memory else summary.size
    return total
