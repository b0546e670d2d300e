"""What the package's modules may import."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import llamasup


def test_no_module_is_in_an_import_cycle():
    """The graph includes imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("llamasup", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "llamasup.models.hub" in imports["llamasup.models.resolve"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_private_module_or_name_is_imported():
    private = []
    for path in Path(llamasup.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{one.name}" for one in node.names)
                private += [f"{path.name}: {name}" for name in names if "._" in name]
    assert private == []
