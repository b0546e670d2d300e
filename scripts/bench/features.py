"""The client's cost, the cache hits of two replicas, and the error in measuring memory."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import openai
import psutil

import llamasup
from bench import wire
from bench.fronts import Bench, one_token
from bench.tables import Table, interleaved
from shaped_model import SMALL, write_shaped_model

TOKENS = 1500
CONVERSATIONS, TURNS = 8, 8
_MESSAGES: Any = [{"role": "user", "content": "Hello"}]
Reader = Callable[[str, dict[str, Any]], Coroutine[None, None, float]]


def client(bench: Bench) -> Table:
    """The client's CPU a streamed token, µs"""

    async def ours(url: str, more: dict[str, Any]) -> float:
        async with (
            llamasup.Client(url) as client,
            client.stream_chat(_MESSAGES, max_tokens=TOKENS, **more) as chunks,
        ):
            began = time.process_time()
            texts = [chunk.text async for chunk in chunks]
            return (time.process_time() - began) / len(texts)

    async def theirs(url: str, more: dict[str, Any]) -> float:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            chunks = await client.chat.completions.create(
                model="a", messages=_MESSAGES, max_tokens=TOKENS, stream=True, extra_body=more
            )
            began = time.process_time()
            texts = [chunk.choices[0].delta.content async for chunk in chunks]
            return (time.process_time() - began) / len(texts)

    def measure(read: Reader) -> dict[str, float]:
        url = f"http://127.0.0.1:{front.port}"
        asked: dict[str, dict[str, Any]] = {"Text": {}, "With 5 probabilities": {"n_probs": 5}}
        return {row: asyncio.run(read(url, more)) * 1e6 for row, more in asked.items()}

    with bench.direct(bench.tiny) as front:
        wire.until_answered(front.port, one_token())
        readers: dict[str, Reader] = {"openai": theirs, "llamasup.Client": ours}
        return interleaved(readers, bench.rounds, measure)


def replicas(bench: Bench) -> Table:
    """Two replicas"""
    seeds = itertools.count()
    with (
        bench.direct(bench.tiny) as one,
        bench.direct(bench.tiny) as other,
        bench.serve({"a": bench.tiny}, replicas=2) as ours,
    ):
        for front in (one, other, ours):
            wire.until_answered(front.port, one_token())
        subjects = {"round robin": [one.port, other.port], "llamasup": [ours.port]}
        return interleaved(subjects, bench.rounds, lambda ports: _converse(ports, next(seeds)))


def memory(bench: Bench) -> Table:
    """Host memory without --cache-ram, MiB"""

    async def measure(model: str | Path, **options: str) -> dict[str, list[float]]:
        words = [str(model), *(word for name in options for word in (f"--{name}", options[name]))]
        command = [sys.executable, "-m", "llamasup", "check", "--json", *words]
        dry_run = json.loads(subprocess.check_output(command))["placement"]["memory"]["host"]
        table = {"model": model, "cache-ram": 0, **options}
        async with llamasup.serve(llamasup.Config(models={"a": table})) as server:
            (before,) = (await server.client.status()).models
            if before.kind == "chat":
                await server.client.complete("word " * 300, max_tokens=5)
            else:
                await server.client.embed(["cat " * 500] * 4)
            (after,) = (await server.client.status()).models
            resident = psutil.Process(after.workers[0].pid).memory_info().rss
        sizes = {
            "the header's estimate": before.memory["host"],
            "the dry run": dry_run,
            "as the worker reported": after.memory["host"],
            "resident after a long input": resident,
        }
        return {name: [size / 2**20] for name, size in sizes.items()}

    models: dict[str, str | Path] = {
        "SmolLM2-135M Q8_0": bench.real,
        "SmolLM2-135M BF16": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
        "all-MiniLM-L6-v2": "hf:sentence-transformers/all-MiniLM-L6-v2",
    }
    table = {name: asyncio.run(measure(model)) for name, model in models.items()}
    # A mapped file would stay resident beside the weights that were repacked from it.
    unmapped = {"ctx-size": "32k", "load-mode": "none"}
    for name, shape in SMALL.items():
        model = write_shaped_model(bench.folder / f"{name}.gguf", shape)
        table[f"Generated, {name}"] = asyncio.run(measure(model, **unmapped))
    return table


def _converse(ports: list[wire.Port], seed: int) -> dict[str, float]:
    """Conversations with one system prompt take their turns in a random order."""
    chance, turns = random.Random(seed), itertools.cycle(ports)
    system = {"role": "system", "content": "Be brief. " * 10}
    conversations = [[system] for _ in range(CONVERSATIONS)]
    cached = total = 0
    for messages in chance.sample(conversations * TURNS, CONVERSATIONS * TURNS):
        messages.append({"role": "user", "content": chance.randbytes(60).hex()})
        body = {"model": "a", "messages": messages, "max_tokens": 8}
        (answer,) = wire.ask_together(next(turns), [wire.request("/v1/chat/completions", body)])
        reply = json.loads(answer)
        messages.append(reply["choices"][0]["message"])
        cached, total = (
            cached + reply["timings"]["cache_n"],
            total + reply["usage"]["prompt_tokens"],
        )
    return {
        "Prompt tokens found in the cache, %": 100 * cached / total,
        "Prompt tokens computed": total - cached,
    }
