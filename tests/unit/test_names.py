"""The names by which a request finds a model, and what a Modelfile adds to it."""

from types import SimpleNamespace

import pytest

from llamasup.models.modelfile import read_parameters
from llamasup.proxy.http.response import HTTPError
from llamasup.proxy.routing import Catalog, ModelInfo

CATALOG = Catalog([ModelInfo(name, (), True, None) for name in ("twin", "Twin", "pirate:latest")])


def test_case_counts_only_where_it_tells_models_apart():
    found = [CATALOG.find(name) for name in ("Pirate", "twin", "Twin:latest", "TWIN")]
    assert [one and one.name for one in found] == ["pirate:latest", "twin", "Twin", None]


@pytest.mark.parametrize("name", ["Twin", "PIRATE"])
def test_a_withheld_model_is_not_taken_for_another(name):
    with pytest.raises(HTTPError, match="may not use"):
        CATALOG.seen_by(SimpleNamespace(models=frozenset({"twin"}))).named(name)


def test_a_templates_own_markers_are_no_stop_words():
    parameters = {"stop": ["<think>", "<END>", "\n"], "num_predict": -2, "num_ctx": 9}
    fields = {"stop": ["<END>", "\n"], "max_tokens": -1}
    assert read_parameters(parameters, "{{ messages }}\n<think>") == (fields, ["num_ctx"])
