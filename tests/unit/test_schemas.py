"""Which keywords of a JSON schema are reported as not enforced."""

import pytest

from llamasup.conversation.schemas import ignored_keywords


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"type": "integer", "minimum": 1}, []),
        ({"type": ["number", "null"], "minimum": 1}, ["minimum"]),
        ({"properties": {"not": {"format": "date"}, "format": {"default": {"if": 1}}}}, []),
        ({"$defs": {"a": {"anyOf": [{"format": "email"}]}}, "uniqueItems": False}, ["format"]),
    ],
)
def test_only_keywords_count_and_not_names_or_values(schema, keywords):
    assert ignored_keywords({"format": {"type": "json_schema", "schema": schema}}) == keywords
