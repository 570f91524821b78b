"""The API page covers exactly the public names, and each has a full docstring and real types."""

import ast
import doctest
import inspect
import pkgutil
import re
import sys
import textwrap
import typing
from collections.abc import Callable
from pathlib import Path

import jax
import optax
import pytest

import ampgrad

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
ENTRIES = re.findall(r"^::: (\S+)$", PAGE, re.MULTILINE)
REPORTS = [entry for entry in ENTRIES if entry.startswith("ampgrad._")]
PUBLIC = [
    *(name for name in ampgrad.__all__ if name != "elastic"),
    *(f"elastic.{name}" for name in ampgrad.elastic.__all__),
]
ONLY_RETURNED = "ampgrad.elastic.Run", "ampgrad.elastic.Sent"
INTERNAL_METHODS = {"ampgrad.Codec.describe_codes"}


def with_methods(entry):
    found = pkgutil.resolve_name(entry)
    members = vars(found) if inspect.isclass(found) else ()
    methods = (
        f"{entry}.{name}"
        for name in members
        if not name.startswith("_")
        and inspect.isroutine(member := getattr(found, name, None))
        and getattr(member, "__module__", "").startswith("ampgrad")
    )
    return [entry, *(method for method in methods if method not in INTERNAL_METHODS)]


def test_the_page_lists_each_public_name_once():
    public = [entry for entry in ENTRIES if entry not in REPORTS]
    assert sorted(public) == sorted(f"ampgrad.{name}" for name in PUBLIC)
    assert {name for name in dir(ampgrad) if name[0] != "_"} - {"demo"} == set(ampgrad.__all__)


def test_the_page_lists_the_reports_that_users_get():
    ranges = ampgrad.range_report(1.0)
    operations = ampgrad.autocast_report(lambda x: x @ x, jax.ShapeDtypeStruct((2, 2), "float32"))
    memory = ampgrad.memory_report(optax.sgd(1.0), 1.0)
    returned = ranges, ranges.total, operations, operations.matmuls[0], memory
    assert set(map(pkgutil.resolve_name, REPORTS)) == set(map(type, returned))


# These two are constructed as Flax's are.
FLAX_CLASSES = "ampgrad.TrainState", "ampgrad.Optimizer"
NAMES = [name for entry in ENTRIES for name in with_methods(entry)]
ROUTINES = [name for name in NAMES if inspect.isroutine(pkgutil.resolve_name(name))]


@pytest.mark.parametrize("name", [x for x in NAMES if x not in FLAX_CLASSES + ONLY_RETURNED])
def test_every_argument_is_documented_in_order(name):
    documented = pkgutil.resolve_name(name)
    section = re.search(
        r"^(?:Args|Attributes):\n((?:    .*\n?)+)", inspect.getdoc(documented), re.MULTILINE
    )
    entries = re.findall(r"^    (?! )\**(.*?):", section[1], re.MULTILINE) if section else []
    assert entries == [name for name in inspect.signature(documented).parameters if name != "self"]


@pytest.mark.parametrize("name", ROUTINES)
def test_every_result_is_documented(name):
    routine = pkgutil.resolve_name(name)
    has_section = bool(re.search(r"^Returns:\n    \S", inspect.getdoc(routine), re.MULTILINE))
    assert has_section == (inspect.signature(routine).return_annotation is not None)


@pytest.mark.parametrize("name", [x for x in PUBLIC if f"ampgrad.{x}" not in ONLY_RETURNED])
def test_every_public_name_has_an_example_that_uses_it(name):
    _, _, section = inspect.getdoc(pkgutil.resolve_name(f"ampgrad.{name}")).partition(
        "\nExamples:\n"
    )
    examples = doctest.DocTestParser().get_examples(section)
    assert any(re.search(rf"\bampgrad\.{name}\b", example.source) for example in examples)
    assert any(example.want for example in examples)


def annotations_of(name):
    """As the page shows them, with their module's globals: of a function, or a class's fields."""
    found = inspect.unwrap(pkgutil.resolve_name(name))
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(found))).body
    if isinstance(definition, ast.ClassDef):
        public = (x for x in definition.body if not getattr(x, "name", "").startswith("_"))
        nodes = [getattr(x, "annotation", None) or getattr(x, "returns", None) for x in public]
    else:
        arguments = (x for x in ast.walk(definition.args) if isinstance(x, ast.arg))
        nodes = [definition.returns, *(x.annotation for x in arguments)]
    return [ast.unparse(node) for node in nodes if node], vars(sys.modules[found.__module__])


def holds_any(hint):
    """What Optax's trees and JAX's dtypes are made of is for them to decide."""
    if hint in typing.get_args(optax.ArrayTree | jax.typing.DTypeLike):
        return False
    if isinstance(hint, str | typing.ForwardRef):
        return bool(re.search(r"\b(Any|Tree|Leaves)\b", str(hint)))
    parts = hint if isinstance(hint, list) else typing.get_args(hint)
    return hint is typing.Any or any(map(holds_any, parts))


def test_a_hidden_any_is_noticed():
    assert all(map(holds_any, [Callable[[typing.Any], int] | None, "list[Tree]"]))


@pytest.mark.parametrize("name", NAMES)
def test_no_type_is_any(name):
    annotations, scope = annotations_of(name)
    assert [text for text in annotations if holds_any(eval(text, scope))] == []


def test_the_table_explains_the_short_names_of_types():
    used = {
        word
        for annotations, scope in map(annotations_of, NAMES)
        for word in re.findall(r"(?<![.\w])[A-Z]\w+", " ".join(annotations))
        if typing.get_args(scope.get(word)) and word not in vars(jax.typing)
    }
    assert set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)) == used
