"""What the workloads share: their sizes, their models and the fronts that contend."""

import contextlib
import functools
import json
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bench import contenders, texts, wire
from bench.chat import Message
from bench.contenders import BARE, OLLAMA, OURS, ROUTER, Contender
from bench.fronts import Bench

OLLAMAS_CONTEXT = 4096  # its default without a GPU, beyond which it cuts a conversation
_SAMPLE_SENTENCES = 100


@dataclass(frozen=True)
class Workload:
    bench: Bench  # with no options, so that each front is on its own defaults
    tokens: int  # of a conversation
    tune_minutes: float

    def contenders(
        self, models: Mapping[str, Path]
    ) -> dict[str, contextlib.AbstractContextManager[Contender]]:
        """Every front that is installed, not yet started. Each has room for one model."""
        found = {BARE: contenders.bare(self.bench, models)}
        found[ROUTER] = contenders.router(self.bench, models)
        if program := shutil.which("ollama"):
            context = max(OLLAMAS_CONTEXT, self.tokens + 2000)
            found[OLLAMA] = contenders.ollama(self.bench, models, program, context)
        return {**found, OURS: contenders.llamasup(self.bench, models)}

    def opening(self, seed: int, tokens: int) -> list[Message]:
        """A conversation's first turn, with a text of about that many tokens."""
        return texts.opening(seed, round(tokens / self._tokens_a_sentence))

    @functools.cached_property
    def twin(self) -> Path:
        """The model with one bit changed, as Ollama would serve equal files from one worker."""
        path = Path(shutil.copyfile(self.bench.real, self.bench.folder / "twin.gguf"))
        # This is the lowest bit of a number in the last tensor.
        offset = path.stat().st_size // 4 * 4 - 64
        with path.open("r+b") as file:
            file.seek(offset)
            (byte,) = file.read(1)
            file.seek(offset)
            file.write(bytes([byte ^ 1]))
        return path

    @functools.cached_property
    def _tokens_a_sentence(self) -> float:
        sample = wire.request("/tokenize", {"content": texts.sentences(0, _SAMPLE_SENTENCES)})
        with contenders.bare(self.bench, {"a": self.bench.real}) as server:
            (body,) = wire.ask_together(server.port("a"), [sample])
        return len(json.loads(body)["tokens"]) / _SAMPLE_SENTENCES


def progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
