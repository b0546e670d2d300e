"""The commands that get, list and remove the models and caches on this machine."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.common import AsJson, ServerPath, reporting, table
from llamasup.errors import InputError
from llamasup.events import Listener, Notice
from llamasup.options import readers
from llamasup.safe_text import printable
from llamasup.units import shown_size

if TYPE_CHECKING:
    from llamasup.maintenance.inventory import Listed

Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")]


def pull(
    names: Annotated[list[str], typer.Argument(help="Each as hf:OWNER/REPO[:QUANT].")],
    no_mmproj: Annotated[bool, typer.Option("--no-mmproj", help="Skip the projector.")] = False,
) -> None:
    """Download or update models from the Hugging Face hub."""
    with reporting() as console:
        hub_names = list(map(_hub_name, names))  # A typo in the last one costs no download.
        for name in hub_names:
            typer.echo(_pull(name, not no_mmproj, console))


def list_models(server: ServerPath = None, as_json: AsJson = False) -> None:
    """List this machine's models, other programs' included."""
    with reporting() as console:
        from llamasup.maintenance.inventory import inventory
        from llamasup.options.settings import Settings

        rows = inventory(Settings(server=server), console)
        if not rows:
            console(Notice("There are no models yet. Get one with `llamasup pull hf:OWNER/REPO`."))
    if as_json:
        typer.echo(json.dumps({"models": list(map(dataclasses.asdict, rows))}))
    elif rows:
        typer.echo(printable(_list_text(rows)))


def rm(
    names: Annotated[list[str], typer.Argument(help="As `list` shows them.")],
    yes: Yes = False,
) -> None:
    """Show the files of downloaded models, and delete them."""
    with reporting():
        from llamasup.models.removal import plan_removal

        removal = plan_removal(names)
        removal.require_unused()
        rows = [(shown_size(one.stat().st_size), _with_its_blob(one)) for one in removal.files]
        rows += [("-", f"{one} (only the link, not {one.readlink()})") for one in removal.links]
        typer.echo(printable("\n".join(table(rows))))
        shared = " Other programs share the hub's cache, and may need them."
        if yes or _confirms(f"Delete these files?{shared if removal.shared else ''}"):
            typer.echo(f"Freed {shown_size(removal.carry_out())}.")


def prune(
    everything: Annotated[
        bool, typer.Option("--all", help="Also free what is current, but can be made again.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Show cached builds and environments, and free old ones."""
    with reporting():
        from llamasup.binary.pin import load_pin
        from llamasup.integrations.systemd.installed import needed_by_units
        from llamasup.maintenance.caches import Item, remove, survey

        def items() -> list[Item]:
            return survey(load_pin(), needed_by_units(), everything=everything)

        sizes = {item: item.size for item in items()}
        rows = [
            (
                shown_size(size),
                one.kind,
                str(one.path),
                f"keep: {one.reason_to_keep}" if one.reason_to_keep else "free",
            )
            for one, size in sizes.items()
        ]
        if rows:
            typer.echo(printable("\n".join(table([("SIZE", "KIND", "PATH", "ACTION"), *rows]))))
        old = [item for item in sizes if not item.reason_to_keep]
        if not old:
            typer.echo("There is nothing to free. `llamasup rm` deletes models.")
        elif yes or _confirms(f"Free {shown_size(sum(map(sizes.__getitem__, old)))}?"):
            # They are checked again, as the user may have taken long to answer.
            old = [item for item in items() if item in old]
            for item in old:
                remove(item)
            typer.echo(f"Freed {shown_size(sum(map(sizes.__getitem__, old)))}.")


def _with_its_blob(path: Path) -> str:
    return f"{path} -> {path.readlink()}" if path.is_symlink() else str(path)


def _hub_name(written: str) -> str:
    from llamasup.models import store
    from llamasup.options.model_word import hub_spelling

    try:
        return readers.HUB_PREFIX + readers.hub_repository(
            hub_spelling(written.removeprefix("https://")) or written
        )
    except ValueError:
        found = store.find(written)
    here = (
        f" {found[0].label} has downloaded it already: `llamasup run {written}`." if found else ""
    )
    raise InputError(
        f"{written} is not a name on the Hugging Face hub, which is all that llamasup downloads "
        f"from. Write hf:OWNER/REPO or hf:OWNER/REPO:QUANT.{here}"
    )


def _pull(name: str, projector: bool, listener: Listener) -> str:
    """Return the name under which the model is listed."""
    from llamasup.models import store
    from llamasup.models.resolve import fetch_models
    from llamasup.models.shards import read_parts
    from llamasup.options.model import Options

    path = fetch_models(Options(model=name, mmproj_auto=projector), listener).model
    assert isinstance(path, Path)
    read_parts(path)
    models = (model for source in (store.HUB, store.CONVERTED) for model in source.models())
    return next((model.name for model in models if model.path == path), name)


def _list_text(rows: "list[Listed]") -> str:
    cells = [
        (
            row.name,
            f"{row.kind}, multimodal" if row.kind and row.projector else row.kind or "-",
            row.quantization or "-",
            shown_size(row.size),
            row.source,
            "cannot load" if row.fault else "",
        )
        for row in rows
    ]
    lines = table([("NAME", "KIND", "QUANT", "SIZE", "SOURCE", ""), *cells])
    notes = [f"{row.name}: {text}" for row in rows for text in (row.fault, *row.warnings) if text]
    return "\n".join([*lines, "", *notes] if notes else lines)


def _confirms(question: str) -> bool:
    """Read the answer from stdin. Raise if there is none, so that a script does not go on."""
    typer.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        typer.echo(err=True)
    if not answer:
        raise InputError("Nothing was deleted, as there was no answer. Add --yes.")
    if not (is_yes := answer.strip().lower() in ("y", "yes")):
        typer.echo("Nothing was deleted.")
    return is_yes
