"""Imports run one way, as docs/contributing.md describes."""

import ast
from pathlib import Path

import pytest

import ampgrad

PACKAGE = Path(ampgrad.__file__).parent
LAYERS = [
    *(
        "_base",
        "_sharding",
        "_jaxpr",
        "_matrices",
        "_comm",
        "_state",
        "_core",
        "_forms",
        "_fp8",
        "_leaves",
    ),
    *("_parts", "_sync", "_step", "_guards", "_api"),
    *("_window", "_gradients"),
    *("_autocast", "_replicas", "_diagnostics", "_checkpoints", "_flax", "elastic"),
]


def names_in(folder):
    return sorted(x.stem for x in folder.iterdir() if not x.name.startswith(("__", ".", "py.")))


def imported_by(module):
    """The dotted names, after `ampgrad`, that a module or a package imports."""
    for path in [*PACKAGE.glob(f"{module}.py"), *PACKAGE.glob(f"{module}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *names in (f"{prefix}{x.name}".split(".") for x in node.names):
                    assert "_src" not in names
                    if package == "ampgrad" and names:
                        yield names


@pytest.mark.parametrize("layer", names_in(PACKAGE))
def test_a_layer_imports_only_those_below_it(layer):
    allowed = ampgrad.__all__ if layer == "demo" else LAYERS[: LAYERS.index(layer)]
    assert {names[0] for names in imported_by(layer)} <= {layer, *allowed}


@pytest.mark.parametrize("part", names_in(PACKAGE / "_parts"))
def test_parts_know_nothing_of_one_another(part):
    own = {part, {"masters": "storage", "guard": "checks"}.get(part)}
    assert {names[1] for names in imported_by(f"_parts/{part}") if names[0] == "_parts"} <= own
