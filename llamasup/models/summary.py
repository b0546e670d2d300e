"""What `llamasup inspect` tells of a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.models.gguf import read_header
from llamasup.models.memory import UBATCH, Estimate, estimate
from llamasup.models.shards import read_parts

# general.file_type, where it says more than the commonest tensor type does.
_MIXTURES = {
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    38: "MXFP4_MOE",
}


@dataclass(frozen=True)
class Summary:
    name: str | None
    architecture: str
    parameters: int
    quantization: str | None
    size: int  # of all its files, in bytes
    trained_context: int | None
    vocabulary: int | None
    chat_template: str | None
    shards: list[str]
    memory: Estimate | None  # None for a file without a context, such as a projector


def summarize(
    path: Path,
    context: int = 0,
    type_k: str = "f16",
    type_v: str = "f16",
    ubatch: int = UBATCH,
    shards: Sequence[Path] | None = None,
) -> Summary:
    """The memory is for `context` tokens; 0 stands for the trained context."""
    parts = read_parts(path, shards_are_listed=bool(shards))
    parts |= {shard: read_header(shard) for shard in shards or ()}
    header = next(iter(parts.values()))  # Only the first shard describes the model.
    by_type = sum((part.weights_by_type for part in parts.values()), Counter[str]())
    commonest = max(by_type, key=by_type.__getitem__, default=None)
    weights = sum(part.tensor_bytes for part in parts.values())
    trained = header.count(".context_length")
    context = context or trained or 0
    return Summary(
        name=header.text("general.name"),
        architecture=header.architecture,
        parameters=by_type.total(),
        quantization=_MIXTURES.get(header.count("general.file_type") or 0, commonest),
        size=sum(part.stat().st_size for part in parts),
        trained_context=trained,
        vocabulary=header.lengths.get("tokenizer.ggml.tokens"),
        chat_template=header.text("tokenizer.chat_template"),
        shards=[str(part) for part in parts],
        memory=estimate(header, weights, context, type_k, type_v, ubatch) if context else None,
    )
