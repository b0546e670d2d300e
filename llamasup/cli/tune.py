"""The command `tune`."""

import json
import signal
from typing import Any

import typer

from llamasup.cli.common import reporting, table
from llamasup.cli.launch_command import LaunchCommand
from llamasup.events import Level, Notice


class TuneCommand(LaunchCommand):
    explanation = (
        "MODEL is what `run` takes, or the name of a model in ./llamasup.toml or in the file of "
        "--write. Options that you give here or have in that config are kept. OPTIONS are any of "
        "llama-server's, such as -c 32k, and these:"
    )

    def format_options(self, ctx: Any, formatter: Any) -> None:
        super().format_options(ctx, formatter)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_dl(
                [
                    ("--clients N", "How many requests you expect at once (4)."),
                    ("--minutes N", "How long it may take, once the model is downloaded (5)."),
                    ("--write FILE", "Add the options to this config, which is made if need be."),
                ]
            )


def tune(context: typer.Context) -> None:
    """Measure which options make a model faster on this machine."""
    with reporting() as console:
        import asyncio

        from llamasup.cli.foreground import allow_open_files
        from llamasup.tune import config_file, report, tuner
        from llamasup.tune.bench import Bench
        from llamasup.tune.other_load import load_warnings
        from llamasup.tune.request import read_request
        from llamasup.tune.target import as_table, find_target

        request = read_request(context.args)
        if request.write:
            config_file.check_path(request.write)
        target = find_target(request)
        if request.write:
            config_file.check_edit(request.write, target.name, target.own)
        console.configure(request.options)
        allow_open_files()
        warnings = list(load_warnings())
        for warning in warnings:
            console(Notice(warning, Level.WARNING))
        # asyncio turns only SIGINT into a cancellation, by which the workers are reaped.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        bench = Bench(target, request.clients, console)
        result = asyncio.run(tuner.tune(bench, request.minutes * 60, console))
        # The result comes first, so that a config that cannot be written does not lose it.
        if request.settings.get("json"):
            facts = {"model": target.name, "clients": request.clients, "warnings": warnings}
            console.result(json.dumps(facts | report.as_json(result)))
        else:
            rows = table(report.speed_rows(result, request.clients))
            console.result("\n".join([*rows, "", *report.advice(result)]))
        if request.write and (keys := target.own | as_table(result.changes)):
            config_file.add_keys(request.write, target.name, keys)
            console(
                Notice(f"Wrote {', '.join(keys)} to [models.{target.name}] in {request.write}.")
            )
