"""The API page covers exactly the public names, and their docstrings every argument."""

import inspect
import pkgutil
import re
from pathlib import Path

import jax
import optax
import pytest

import ampgrad

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
ENTRIES = re.findall(r"^::: (\S+)$", PAGE, re.MULTILINE)
REPORTS = [entry for entry in ENTRIES if entry.startswith("ampgrad._")]
INTERNAL_METHODS = {"ampgrad.Codec.codes_for"}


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
    assert sorted(public) == sorted(f"ampgrad.{name}" for name in ampgrad.__all__)
    assert {name for name in dir(ampgrad) if name[0] != "_"} - {"demo"} == set(ampgrad.__all__)


def test_the_page_lists_the_reports_that_users_get():
    ranges = ampgrad.range_report(1.0)
    operations = ampgrad.autocast_report(lambda x: x @ x, jax.ShapeDtypeStruct((2, 2), "float32"))
    memory = ampgrad.memory_report(optax.sgd(1.0), 1.0)
    returned = ranges, ranges.total, operations, operations.matmuls[0], memory
    assert set(map(pkgutil.resolve_name, REPORTS)) == set(map(type, returned))


# These two are constructed as Flax's are.
FLAX_CLASSES = "ampgrad.TrainState", "ampgrad.Optimizer"


@pytest.mark.parametrize(
    "name",
    [name for entry in ENTRIES for name in with_methods(entry) if name not in FLAX_CLASSES],
)
def test_every_argument_is_documented_in_order(name):
    documented = pkgutil.resolve_name(name)
    section = re.search(
        r"^(?:Args|Attributes):\n((?:    .*\n?)+)", inspect.getdoc(documented), re.MULTILINE
    )
    assert section
    entries = re.findall(r"^    (?! )\**(.*?):", section[1], re.MULTILINE)
    assert entries == [name for name in inspect.signature(documented).parameters if name != "self"]
