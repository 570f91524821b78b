"""The demo, the benchmarks and the notebooks see the package as its users do."""

import ast
from pathlib import Path

import nbformat
import pytest

import ampgrad

ROOT = Path(__file__).parents[2]
PUBLIC = {*ampgrad.__all__, "demo", "__file__", "__version__"}


def list_names(source):
    """Lists the dotted names that `source` imports or reads, each split at its dots."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).partition("(")[0].split(".")


def read_names(folder):
    for path in [*ROOT.glob(f"{folder}/**/*.py"), *ROOT.glob(f"{folder}/*.ipynb")]:
        source = path.read_text("utf-8")
        if path.suffix == ".ipynb":
            cells = nbformat.reads(source, 4).cells
            source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
        yield from ((path.name, name) for name in list_names(source))


def is_private(name):
    package, *parts = name
    if package != "ampgrad" or not parts:
        return False
    return parts[0] not in PUBLIC or any(part.startswith("_") for part in parts[1:])


@pytest.mark.parametrize("folder", ["ampgrad/demo", "benchmarks", "notebooks"])
def test_only_public_names_are_used(folder):
    used = [(file, name) for file, name in read_names(folder) if name[0] == "ampgrad"]
    assert used
    assert [(file, name) for file, name in used if is_private(name)] == []


@pytest.mark.parametrize(
    ("folder", "above"),
    [("benchmarks", {"notebooks", "lab"}), ("ampgrad/demo", {"benchmarks", "notebooks", "lab"})],
)
def test_nothing_imports_what_is_built_on_it(folder, above):
    assert [(file, name) for file, name in read_names(folder) if name[0] in {*above, "tests"}] == []


@pytest.mark.parametrize(
    "source",
    ["from ampgrad._base import trees", "import ampgrad.elastic._run", "ampgrad._state.layer(x)"],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert any(map(is_private, list_names(source)))
