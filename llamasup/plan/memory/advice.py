"""Telling the user of a model that does not fit: how much is missing, and what would fit."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from llamasup.errors import ServerError
from llamasup.options.generated import FlashAttn
from llamasup.options.settings import HOST
from llamasup.options.slots import context_parts
from llamasup.placement import CPU
from llamasup.plan.memory.curve import STEP, Curve, longest_context
from llamasup.plan.memory.dry_run import DryRuns
from llamasup.plan.memory.layout import Footprint, Layout, arrange
from llamasup.plan.memory.needs import Memory, label_of
from llamasup.plan.memory.usage import Usage
from llamasup.plan.worker_spec import WorkerSpec
from llamasup.units import shown_size, shown_tokens

QUANTIZED_CACHE = ("-ctk", "q8_0", "-ctv", "q8_0")
ONE_SLOT = ("-np", "1")
ADVICE_SECONDS = 20  # The load waits for it, and must not seem to have stalled.
SMALLEST_MARGIN_MIB = 256  # We advise no smaller one.


@dataclass(frozen=True)
class Cut:
    """A context that we chose shorter than the trained one. Contexts are those of one request."""

    spec: WorkerSpec
    trained: int
    chosen: int
    missing: Memory  # for the trained one
    companions: Sequence[str]
    with_a_quantized_cache: int | None

    @property
    def fact(self) -> str:
        return f"The context was cut from {self.trained} to {self.chosen} tokens"

    def __str__(self) -> str:
        beside = f" beside {', '.join(self.companions)}" if self.companions else ""
        why = f"all of it needs {_amounts(self.missing, 'more ')}{beside}"
        longer, more = self.with_a_quantized_cache or 0, ""
        if longer > self.chosen:
            more = f" With {' '.join(QUANTIZED_CACHE)}, {_context(self.spec, longer)} fits."
        return (
            f"{self.fact}, as {why if self.missing else 'each replica is to stay on one GPU'}."
            f"{more} Set {_context(self.spec, self.chosen)} to accept it."
        )


@dataclass(frozen=True)
class Fit:
    """What there is to say of one worker's layout, before and after its load."""

    layout: Layout
    cut: Cut | None
    remedies: Sequence[str] | None = None  # None if they were not found out
    with_experts_on_cpu: str | None = None  # the context that then fits, for a mixture

    @property
    def refusal(self) -> str | None:
        """Say why --require-gpu forbids the load, if it does."""
        return f"--require-gpu is set, but {self._shortage}" if self.layout.is_refused else None

    def warning(self, usage: Usage) -> str | None:
        """Return the one warning for a worker that has come to this usage, if any is due."""
        layout, cut = self.layout, f" {self.cut.fact}." if self.cut else ""
        if spill := spilled(layout.usage, usage):
            why = f": {self._shortage}.{cut} {self.advice}" if layout.spills else "."
            return f"{spill}, which is slow{why}"
        # Where nothing is moved, a model may well run within the margins.
        beyond = layout.missing - layout.margins
        if layout.spills or not beyond:
            return str(self.cut) if self.cut else None
        needs = _amounts(Memory({name: layout.needs[name] for name in beyond}))
        rough = "" if layout.usage.measured else ", by a rough estimate"
        advice = f" {self.advice}" if layout.is_short and layout.usage.measured else ""
        return (
            f"The model needs {needs}{rough}, which is {shown_size(beyond.total())} more than is "
            f"free. It loads alone, and may be slow or fail.{cut}{advice}"
        )

    @property
    def _shortage(self) -> str:
        layout = self.layout
        missing = Memory({name: layout.missing[name] for name in layout.gpus})
        margin = shown_size(max(layout.margins.values(), default=0))
        return (
            f"the model needs {_amounts(missing, 'more ')}, with {margin} kept free (--fit-target)"
        )

    @property
    def advice(self) -> str:
        if self.remedies is None:
            return (
                "Lower --ctx-size, quantize the cache (-ctk q8_0 -ctv q8_0), or free some memory."
            )
        sentences = [
            self.remedies and f"All layers fit with {', or with '.join(self.remedies)}.",
            self.with_experts_on_cpu
            and f"With --cpu-moe, the rest fits at {self.with_experts_on_cpu}.",
        ]
        return " ".join(map(str, filter(None, sentences))) or (
            "No shorter context makes all layers fit. Free some memory, use a smaller "
            "quantization, or set --n-gpu-layers to accept it."
        )


async def judge(dry_runs: DryRuns, layout: Layout, cut: Cut | None) -> Fit:
    """Find by dry runs what would make a layout fit, if it does not."""
    if layout.is_short and layout.usage.measured:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ADVICE_SECONDS):
                return await _with_remedies(dry_runs, layout, cut)
    return Fit(layout, cut)


async def _with_remedies(dry_runs: DryRuns, layout: Layout, cut: Cut | None) -> Fit:
    spec, remedies = layout.spec, []
    context = layout.usage.context // context_parts(spec.options)

    def fits(points: dict[Curve, Footprint]) -> bool:
        return not arrange(list(points.values()), layout.room)[0].is_short

    async def longest(curve: Curve) -> int | None:
        with contextlib.suppress(ServerError):
            return await longest_context([curve], fits, min(STEP, context))
        return None

    curve = Curve(dry_runs, spec, context)
    if shorter := await longest(curve):
        remedies.append(_context(spec, shorter))
    quantized = await longest(curve.with_options(QUANTIZED_CACHE)) if may_quantize(spec) else None
    if quantized and quantized > (shorter or 0):
        also = [_context(spec, quantized)] if quantized < context else []
        remedies.append(" ".join([*also, *QUANTIZED_CACHE]))
    # These models keep a window or a state for each slot, however short the context is.
    has_slot_memory = any(map(spec.header.count, (".attention.sliding_window", ".ssm.state_size")))
    if has_slot_memory and spec.options.parallel is None:
        alone = await longest(curve.with_options(ONE_SLOT))
        if alone and alone > (shorter or 0):
            also = [_context(spec, alone)] if alone < context else []
            remedies.append(" ".join([*also, *ONE_SLOT]))
    margin = min(layout.margins[name] - layout.missing[name] for name in layout.gpus) >> 20
    if margin >= SMALLEST_MARGIN_MIB and layout.spills:
        remedies.append(f"--fit-target {margin - margin % 64}")
    if not (layout.spills and spec.header.count(".expert_count")):
        return Fit(layout, cut, remedies)
    offloaded = await longest(
        Curve(dry_runs, spec, cut.trained if cut else context, ("--cpu-moe",))
    )
    return Fit(layout, cut, remedies, _context(spec, offloaded) if offloaded else None)


def spilled(intended: Usage, usage: Usage) -> str | None:
    """Say what runs on the CPU although nobody asked for that."""
    on_cpu, count = usage.layers.get(CPU, 0), sum(usage.layers.values())
    weights = intended.weights_on_gpus - usage.weights_on_gpus
    if on_cpu > intended.layers.get(CPU, 0):
        return f"{on_cpu} of {count} layers run on the CPU"
    if weights > intended.weights_on_gpus // 1000:  # Buffers are padded in different ways.
        return f"{shown_size(weights)} of weights are on the CPU"
    return None


def may_quantize(spec: WorkerSpec) -> bool:
    options = spec.options
    is_set = options.cache_type_k or options.cache_type_v
    return not is_set and options.flash_attn is not FlashAttn.OFF


def _context(spec: WorkerSpec, of_a_request: int) -> str:
    return f"-c {shown_tokens(of_a_request * context_parts(spec.options))}"


def _amounts(sizes: Memory, more: str = "") -> str:
    def place(name: str) -> str:
        return "of host memory" if name == HOST else f"on {label_of(name)}"

    return " and ".join(f"{shown_size(sizes[name])} {more}{place(name)}" for name in sorted(+sizes))
