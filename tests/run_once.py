"""A Pytest plugin that shares the tests out among several runs, so that each passes only once."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--passed",
        type=Path,
        metavar="FILE",
        help="leave out the tests that FILE lists, and add to it those that pass",
    )


@pytest.hookimpl(trylast=True)  # After `tests.cover` has chosen among all the cases.
def pytest_collection_modifyitems(config, items):
    if (path := config.getoption("--passed")) and path.exists():
        passed = set(path.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("--passed")) and not hasattr(config, "workerinput"):
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{x.nodeid}\n" for x in terminalreporter.stats.get("passed", ()))
