"""A Pytest plugin for a JAX that is too new for Flax's NNX: the tests that use NNX skip."""

import importlib
import sys

import flax
import pytest


class _Skipper:
    """Stands in for `flax.nnx`. Using it skips the test, or the module that is being imported."""

    def __init__(self, error):
        self._reason = f"NNX does not import beside this JAX: {error}"

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # Pytest and doctest probe for these.
            raise AttributeError(name)
        pytest.skip(self._reason, allow_module_level=True)


def pytest_configure(config):
    if config.getoption("--nnx-may-fail"):
        try:
            importlib.import_module("flax.nnx")
        except ImportError as error:
            # Not in `sys.modules`, where ampgrad would take it for the real one.
            flax.nnx = _Skipper(error)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Forgets a module that skipped in mid-import. Pytest would hand out its first half."""
    report = yield
    if report.skipped:
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


def pytest_addoption(parser):
    parser.addoption(
        "--nnx-may-fail",
        action="store_true",
        help="if flax.nnx does not import, skip the tests that use it",
    )
