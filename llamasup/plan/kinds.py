"""Telling chat, embedding and rerank models apart."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from llamasup.errors import Fault
from llamasup.models.gguf import Header, read_header
from llamasup.models.shards import read_parts
from llamasup.options.generated import Pooling
from llamasup.options.model import Options
from llamasup.options.slots import context_parts

# An input is read in one pass, whose memory grows with the square of the input's length.
LONGEST_DEFAULT_CONTEXT = 8192
_POOLINGS = {1: Pooling.MEAN, 2: Pooling.CLS, 3: Pooling.LAST, 4: Pooling.RANK}  # by GGUF value


class Kind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANK = "rerank"


def kind_of(options: Options) -> Kind:
    if options.rerank or (options.embedding and options.pooling is Pooling.RANK):
        return Kind.RERANK
    return Kind.EMBEDDING if options.embedding else Kind.CHAT


def is_encoder(header: Header) -> bool:
    return header.count(".attention.causal") == 0


def ranking_faults(options: Options, model: Path) -> Iterator[Fault]:
    """llama-server ranks with any model, and takes the first value of its output for the score."""
    if kind_of(options) is not Kind.RERANK:
        return
    own = read_parts(model, shards_are_listed=bool(options.shard))
    parts = [*own.values(), *map(read_header, options.shard or ())]
    if not any(part.has_classifier for part in parts):
        lacks = "has no classifier"
    elif parts[0].architecture == "bert" and not any(part.has_pooler for part in parts):
        lacks = "was converted without its pooler"
    else:
        return
    yield Fault(
        f"{model} {lacks}, so it would rank at random. Name the hub repository of a reranker's "
        "original safetensors, as hf:OWNER/REPO, and llamasup converts it whole.",
        "model",
    )


def suited_to_its_kind(options: Options, header: Header) -> Options:
    """Set the options that an embedding or rerank model needs, where the user has not."""
    pooling = options.pooling or _POOLINGS.get(header.count(".pooling_type") or 0)
    if options.rerank is None and options.embedding is not False:
        if pooling is Pooling.RANK or (
            is_encoder(header) and header.has_classifier and not pooling
        ):
            options = options.replace(rerank=True)
        elif is_encoder(header) or header.count(".pooling_type"):
            options = options.replace(embedding=True)
    if kind_of(options) is Kind.CHAT:
        return options

    trained = header.count(".context_length") or LONGEST_DEFAULT_CONTEXT
    if not options.ctx_size:
        of_a_request = min(trained, LONGEST_DEFAULT_CONTEXT)
        options = options.replace(ctx_size=of_a_request * context_parts(options))
    # Only a decoder that pools its last token can read an input in several batches.
    can_split = not is_encoder(header) and pooling is Pooling.LAST and not options.rerank
    if can_split or options.ubatch_size:
        return options.replace(batch_size=options.batch_size or options.ubatch_size)
    batch = options.batch_size or min(options.ctx_size or trained, trained)
    return options.replace(batch_size=batch, ubatch_size=batch)
