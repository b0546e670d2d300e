"""What llama-server's grammar leaves out of a JSON schema, so that an answer may break it."""

from collections.abc import Iterator

_IGNORED = {
    *("not", "if", "multipleOf", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_ONLY_FOR_INTEGERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FORMATS = ("date", "time", "date-time", "uuid", *(f"uuid{version}" for version in "12345"))
_OF_NAMES = ("properties", "$defs", "definitions")  # Their keys are no keywords.
_OF_VALUES = ("const", "enum", "default", "examples")


def ignored_keywords(*values: object) -> list[str]:
    """Look through schemas, or the fields that hold them."""
    found, todo = set[str](), list(values)
    while todo:
        if isinstance(node := todo.pop(), list):
            todo += node
        elif isinstance(node, dict):
            found.update(_ignored_in(node))
            for key, value in node.items():
                if key in _OF_NAMES and isinstance(value, dict):
                    todo += value.values()
                elif key not in _OF_VALUES:
                    todo.append(value)
    return sorted(found)


def _ignored_in(schema: dict[str, object]) -> Iterator[str]:
    yield from (key for key in schema.keys() & _IGNORED if schema[key] is not False)
    kind = schema.get("type")
    if "number" in (kind if isinstance(kind, list) else [kind]):
        yield from schema.keys() & _ONLY_FOR_INTEGERS
    if isinstance(wanted := schema.get("format"), str) and wanted not in _FORMATS:
        yield "format"
