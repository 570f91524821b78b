"""The plugins with which CI shares the tests out among versions of JAX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = {
    "flax/__init__.py": "",
    "flax/nnx.py": "import os\nif os.getenv('NNX') == 'broken': raise ImportError\nModule = object",
    "test_on_import.py": "from flax import nnx\nclass M(nnx.Module): ...\ndef test_class(): ...",
    "test_on_import_too.py": "from test_on_import import M\ndef test_user(): ...",
    "test_mixed.py": """
from flax import nnx
def test_plain(): ...
def test_plain_with_nnx(): nnx.Module
""",
}


@pytest.mark.slow
def test_a_second_run_takes_exactly_the_tests_that_needed_nnx(tmp_path):
    (tmp_path / "flax").mkdir()
    for name, source in SUITE.items():
        (tmp_path / name).write_text(source)

    def run(nnx):
        flags = "-p tests.run_once -p tests.without_nnx -p xdist -n 1 --import-mode=importlib"
        command = sys.executable, "-m", "pytest", *flags.split(), "--nnx-may-fail", "--passed=list"
        settings = {"NNX": nnx, "PYTHONPATH": str(Path(__file__).parents[1])}
        settings["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True, timeout=120)
        return (tmp_path / "list").read_text().split()

    assert run("broken") == ["test_mixed.py::test_plain"]
    assert sorted(run("working")) == [
        "test_mixed.py::test_plain",
        "test_mixed.py::test_plain_with_nnx",
        "test_on_import.py::test_class",
        "test_on_import_too.py::test_user",
    ]
