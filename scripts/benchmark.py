"""Measure llamasup beside the bare server, nginx, llama-server's router and Ollama. Linux only."""

import contextlib
import os
import resource
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bench import beyond, cold_build, fairness, features, hop, lifecycle, scale
from bench.fronts import Bench
from bench.tables import markdown
from llamasup.binary.backend import Backend
from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import load_pin
from llamasup.cli.console import Console
from llamasup.spec.worker import plan_command
from tiny_model import write_tiny_model

REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
USUAL = {
    "tiny": hop.tiny_model,
    "real": hop.real_model,
    "scale": scale.scale,
    "fairness": fairness.fairness,
    "swaps": lifecycle.swaps,
    "starts": lifecycle.starts,
    "help": lifecycle.help_text,
    "idle": lifecycle.idle,
    "client": features.client,
    "replicas": features.replicas,
    "memory": features.memory,
    "rpc": beyond.rpc,
}
PARTS = USUAL | {"ray": beyond.ray, "build": cold_build.cold_build}


def main(
    parts: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(PARTS)}; by default all but the last two."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    """Print a table for each part: medians, with the range of the middle half of the rounds."""
    if unknown := set(parts or ()) - PARTS.keys():
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(PARTS)}.")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Console()) as console:
        binary = build(load_pin(), BuildRequest(Backend.CPU), console)
        os.environ["LLAMASUP_SERVER"] = str(binary)
        tiny, real = write_tiny_model(Path(name, "tiny.gguf")), plan_command([REAL_MODEL], console)
        bench = Bench(binary, Path(name), tiny, real.model, rounds)
        for part in (PARTS[one] for one in parts or USUAL):
            typer.echo(markdown(part.__doc__ or "", part(bench)))


if __name__ == "__main__":
    typer.run(main)
