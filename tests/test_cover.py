"""`make test` leaves out combinations of settings, and never a whole test by mistake."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

@pytest.fixture(params=["f1", "f2"])
def fixture(): ...

@pytest.mark.parametrize("x", [[1], [2], [3]], ids=["x1", "x2", "x3"])
def test_product(x, fixture): ...

@pytest.mark.parametrize(("a", "b"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_table(a, b): ...

@pytest.mark.parametrize("x", ["one", "one_more", "two"])
@pytest.mark.quick_cases("one")
def test_named(x, fixture): ...

@pytest.mark.parametrize("x", ["renamed"])
@pytest.mark.quick_cases("one")
def test_stale(x): ...

@pytest.mark.parametrize("x", [pytest.param("slow", marks=pytest.mark.exhaustive), "fast"])
def test_marked(x, fixture): ...
"""


@pytest.mark.slow
def test_the_cases_that_stay(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "not exhaustive"]
    command += ["-p", "tests.conftest", "--disable-plugin-autoload", tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert re.findall(r"::test_(\w+\[.*\])", output) == [
        *("product[f1-x1]", "product[f1-x3]", "product[f2-x2]"),
        *("table[1-1]", "table[1-2]", "table[2-1]", "table[2-2]"),
        *("named[f1-one]", "named[f2-one]"),
        "stale[renamed]",
        *("marked[f1-fast]", "marked[f2-fast]"),
    ]
