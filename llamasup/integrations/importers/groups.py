"""llama-swap's rules for which models are loaded together."""

from llamasup.integrations.importers.result import Imported, Note, Table
from llamasup.integrations.importers.swap_yaml import mapping, sequence, switch

_INSTEAD = "Memory decides what is loaded together; see max-loaded, memory and pinned."


def read_groups(result: Imported, config: Table) -> None:
    routing = mapping(config.get("routing"))
    router = mapping(routing.pop("router", None))
    for key in routing:
        result.leave_out(f"routing.{key}", "no counterpart.")
    engine = "matrix" if config.get("matrix") else router.get("use") or "group"
    if engine != "group":
        result.leave_out(str(engine), f"its rules for swapping. {_INSTEAD}")
        return
    written = config.get("groups") or mapping(router.get("settings")).get("groups")
    groups = {name: mapping(group) for name, group in mapping(written).items()}
    if all(map(_runs_one_model_alone, groups.values())):
        # We refuse preloads that cannot all stay, where llama-swap loads them in turn.
        result.top["max-loaded"] = max(1, sum("preload" in one for one in result.models.values()))
        return
    for name, group in groups.items():
        result.leave_out(f"group {name}", f"its rules for swapping. {_INSTEAD}")
        if switch(group, "persistent", default=False) and not _swaps(group):
            for member in map(str, sequence(group.get("members"))):
                _pin(result, member)


def _swaps(group: Table) -> bool:
    return switch(group, "swap", default=True) and len(sequence(group.get("members"))) > 1


def _runs_one_model_alone(group: Table) -> bool:
    is_single = _swaps(group) or len(sequence(group.get("members"))) <= 1
    is_exclusive = switch(group, "exclusive", default=True)
    return is_single and is_exclusive and not switch(group, "persistent", default=False)


def _pin(result: Imported, name: str) -> None:
    if table := result.models.get(name):
        table["pinned"] = True
        result.note(Note.CHANGED, name, "persistent became pinned, which also loads at the start.")
        if table.pop("idle-unload", None):
            result.leave_out(name, "its ttl, as a pinned model is never unloaded.")
