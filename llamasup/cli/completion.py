"""Shell completion of llama-server's options. It uses the pin's, so that no binary is run."""

from typing import Any

import typer
from typer._click.shell_completion import CompletionItem
from typer.core import TyperCommand


class WithServerOptions(TyperCommand):
    def shell_complete(self, ctx: Any, incomplete: str) -> list[CompletionItem]:
        from llamasup.options.flags import long_name
        from llamasup.options.generated import PINNED
        from llamasup.options.roles import refusal

        usable = (flag for flag in PINNED.values() if not refusal(long_name(flag.names)))
        names = [name for flag in usable for name in flag.spellings if name.startswith(incomplete)]
        return super().shell_complete(ctx, incomplete) + [CompletionItem(name) for name in names]


def complete_value(context: typer.Context, incomplete: str) -> list[str]:
    """The choices of the option before the cursor. With none, the shell offers files."""
    from llamasup.options.model import FIELD_BY_SPELLING, enum_of, spelled

    previous = (context.params.get("words") or [""])[-1]
    field = FIELD_BY_SPELLING.get(spelled(previous)) if previous.startswith("-") else None
    choices = enum_of(field) or () if field else ()
    return [choice.value for choice in choices if choice.startswith(incomplete)]
