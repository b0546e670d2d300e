"""llama-swap's parameter filters, as presets and as a model's own defaults.

llama-swap forces a value unless its name ends in "?". Here a request's own field always wins.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llamasup.integrations.importers.arguments import read_arguments
from llamasup.integrations.importers.result import Imported, Note, Table
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED
from llamasup.plan.config.policy import model_name
from llamasup.plan.config.presets import preset_field

# The options that set a request's default, by the request's field.
_OPTIONS = {
    "max_tokens": "--n-predict",
    "temperature": "--temp",
    "typical_p": "--typical",
    **{
        field: "--" + field.replace("_", "-")
        for field in (
            *("top_k", "top_p", "min_p", "top_n_sigma", "seed", "repeat_penalty", "repeat_last_n"),
            *("presence_penalty", "frequency_penalty", "dry_multiplier", "dry_base"),
            *("xtc_probability", "xtc_threshold", "chat_template_kwargs", "reasoning_effort"),
        )
    },
}


def read_filters(
    result: Imported, name: str, table: Table, filters: Table, expand: Callable[[Any], Any]
) -> None:
    """`expand` fills macros in, and gives numbers and switches their types."""
    for_all = expand(filters.get("setParams") or {})
    by_name = expand(filters.get("setParamsByID") or {})
    tables = by_name.values() if isinstance(by_name, dict) else [by_name]
    if not all(isinstance(one, dict) for one in (for_all, *tables)):
        result.leave_out(name, "its filters, which are not tables of parameters.")
        return
    shared = _fields(result, name, for_all)
    own = shared | _fields(result, name, by_name.get(name, {}))
    _set_options(result, name, table, own)
    for preset, parameters in by_name.items():
        if preset != name:
            fields = shared | _fields(result, preset, parameters)
            result.presets[model_name(preset)] = {"model": name, **fields}
            if lost := [one for one in own if one in _OPTIONS and one not in fields]:
                result.leave_out(preset, f"that it did without {name}'s own {', '.join(lost)}.")
    if any(not key.endswith("?") for one in (for_all, *by_name.values()) for key in one):
        text = "Its filters overruled a request's own fields. They are now defaults."
        result.note(Note.CHANGED, name, text)
    for key, value in filters.items():
        if value and key not in ("setParams", "setParamsByID"):
            result.leave_out(name, f"the filter {key} has no counterpart.")


def _fields(result: Imported, where: str, parameters: Mapping[str, Any]) -> Table:
    fields = {}
    for key, value in parameters.items():
        try:
            if _has_a_null(value):
                raise ValueError("holds a null, which TOML cannot write.")
            field, checked = preset_field(key.removesuffix("?"), value)
        except ValueError as error:
            result.leave_out(where, f"the parameter {key} {error}")
        else:
            fields[field] = checked
    fields.pop("model", None)  # In a preset, that names the model.
    return fields


def _has_a_null(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_has_a_null, items))


def _set_options(result: Imported, name: str, table: Table, fields: Table) -> None:
    for field, value in fields.items():
        if field not in _OPTIONS:
            result.leave_out(name, f"the parameter {field}, which only a preset can set.")
            continue
        if isinstance(value, dict):
            value = json.dumps(json.loads(table.get(_OPTIONS[field][2:], "{}")) | value)
        argv = [f"{_OPTIONS[field]}={value}"]
        table |= read_arguments(result, name, argv, Flags(PINNED.values()))
