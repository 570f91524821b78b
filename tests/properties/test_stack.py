"""Random stacks and runs, against the NumPy model.

`AMPGRAD_MODEL_SEEDS=100 pytest tests/properties` searches longer, with ten examples for each seed
and form of the gates. It spends up to five minutes on shrinking a failure.
"""

import os

import hypothesis
import jax
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from tests.properties import strategies
from tests.properties.compare import compare
from tests.properties.library import Library, find_fragments

SEEDS = os.environ.get("AMPGRAD_MODEL_SEEDS")


@pytest.mark.parametrize("seed", range(int(SEEDS or 2)))
@pytest.mark.quick_cases("accelerator-1")
def test_the_stack_follows_the_model(seed, platform):
    compiled = {}

    # Past ten examples Hypothesis turns to near copies, which cost as much to compile as new ones.
    @hypothesis.seed(f"{seed} {platform}")
    @hypothesis.settings(
        max_examples=10 if SEEDS else 6,
        phases=[Phase.generate, Phase.shrink] if SEEDS else [Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategies.settings(), st.data())
    def check(setting, data):
        if repr(setting) not in compiled:
            compiled[repr(setting)] = Library(setting), find_fragments(setting)
        for _ in range(3):
            compare(*compiled[repr(setting)], data.draw(strategies.runs(setting)))

    check()
    if SEEDS:  # A long search would run out of memory mappings for its programs.
        jax.clear_caches()
