"""Looking through JSON schemas, for what llama-server's grammar leaves out or fails on."""

from collections.abc import Iterator

_IGNORED = {
    *("not", "if", "multipleOf", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_ONLY_FOR_INTEGERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FORMATS = ("date", "time", "date-time", "uuid", *(f"uuid{version}" for version in "12345"))
_OF_NAMES = ("properties", "$defs", "definitions")  # Their keys are no keywords.
_MAY_BE_NULL = ("const", "default")
_OF_VALUES = (*_MAY_BE_NULL, "enum", "examples")


def ignored_keywords(*values: object) -> list[str]:
    """Return the keywords that an answer may break."""
    return sorted({keyword for schema in _schemas_in(*values) for keyword in _ignored_in(schema)})


def drop_null_keywords(value: object) -> None:
    for schema in _schemas_in(value):
        for key in [key for key in schema if schema[key] is None and key not in _MAY_BE_NULL]:
            del schema[key]


def _schemas_in(*values: object) -> Iterator[dict[str, object]]:
    """The values are schemas, or fields that hold them."""
    todo = list(values)
    while todo:
        if isinstance(node := todo.pop(), list):
            todo += node
        elif isinstance(node, dict):
            yield node
            for key, value in node.items():
                if key in _OF_NAMES and isinstance(value, dict):
                    todo += value.values()
                elif key not in _OF_VALUES:
                    todo.append(value)


def _ignored_in(schema: dict[str, object]) -> Iterator[str]:
    yield from (key for key in schema.keys() & _IGNORED if schema[key] is not False)
    kind = schema.get("type")
    if "number" in (kind if isinstance(kind, list) else [kind]):
        yield from schema.keys() & _ONLY_FOR_INTEGERS
    if isinstance(wanted := schema.get("format"), str) and wanted not in _FORMATS:
        yield "format"
