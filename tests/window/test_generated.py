"""Generated models against the plain loop.

`AMPGRAD_MODEL_SEEDS=100 pytest tests/window/test_generated.py` searches longer.
"""

import os

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from tests.window import models
from tests.window.models import Model, make_batch, make_params
from tests.window.oracle import assert_near, compile_noted, plain_loop, window

pytestmark = pytest.mark.usefixtures("small_chunks")

SEEDS = int(os.environ.get("AMPGRAD_MODEL_SEEDS", 4))
COUNT, KEY = 4, jax.random.key(0)
MODELS = st.builds(
    Model,
    st.lists(st.sampled_from([*models.LAYERS]), min_size=1, max_size=3).map(tuple),
    *(st.sampled_from([*x]) for x in (models.STACKS, models.HEADS, models.LOSSES, models.AUX)),
    st.booleans(),
)
WEIGHTS = st.none() | st.lists(st.sampled_from([0, 1, 3, 10]), min_size=4, max_size=4).filter(any)


def compare(model, together, weights=None, rows=2, length=7):
    """A micro-batch of weight 0 holds NaN. Returns the window's notes."""
    params, batch, settings = make_params(), make_batch(COUNT * rows, length), {}
    if weights:
        batch["weight"] = np.repeat(np.float32(weights), rows)
        batch["gain"][batch["weight"] == 0] = np.nan
        settings["weight"] = lambda batch, key: batch["weight"].sum()
    differentiate = window(model, COUNT, together=together, has_aux=True, **settings)
    compiled, notes = compile_noted(differentiate, params, batch, KEY)
    assert ("plain loop:" in notes) == (together is None), notes
    assert "No micro-batches run together" not in notes
    assert_near(compiled(params, batch, KEY), plain_loop(model, params, batch, COUNT, KEY, weights))
    return notes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.quick_cases("0")
def test_a_generated_model_gives_the_numbers_of_the_plain_loop(seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=8 if seed else 4,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(
        MODELS, st.sampled_from([4, 2, 1, "auto"]), WEIGHTS, st.integers(1, 3), st.integers(4, 9)
    )
    def check(model, together, weights, rows, length):
        compare(model, together, weights, rows, length)

    check()
    jax.clear_caches()  # A long search would run out of memory mappings for its programs.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "stack"),
    [(tuple(models.LAYERS)[index::10], stack) for index, stack in enumerate(models.STACKS)],
    ids=[*models.STACKS],
)
@pytest.mark.parametrize("together", [2, 4, 1, None])
def test_every_layer_and_stack_with_nan_at_weight_0(layers, stack, together):
    compare(Model(layers, stack, "tied"), together, [3, 0, 1, 10])


@pytest.mark.slow
@pytest.mark.parametrize("loss", models.CHUNKED_LOSSES)
@pytest.mark.parametrize("head", models.HEADS)
def test_usual_losses_run_in_chunks(head, loss):
    notes = compare(Model((), head=head, loss=loss, aux="accuracy"), 2, [1, 0, 3, 1])
    assert "chunks" in notes
    needs_all_rows = loss in ("perplexity", "hardest row", "centred", "softmax of all")
    assert ("since the gradient needs a sum over all rows" in notes) == needs_all_rows


@pytest.mark.parametrize("loss", models.OTHER_LOSSES)
@pytest.mark.parametrize("together", [1, 4])
def test_a_loss_that_couples_its_rows_keeps_them_whole(loss, together):
    notes = compare(
        Model((), loss=loss), together, rows=1 + (loss not in ("strided", "by position"))
    )
    assert "chunks" not in notes


@pytest.mark.slow
@pytest.mark.parametrize("head", ["own", "table first"])
def test_logits_run_in_chunks_without_micro_batches(head):
    model, args = Model(head=head), (make_params(), make_batch(2, 7), KEY)
    differentiate = window(model, None, has_aux=True)
    expected = jax.jit(jax.value_and_grad(model, has_aux=True))(*args)
    assert_near(jax.jit(differentiate)(*args), expected)
    assert f"2,7,{models.CLASSES}]" not in str(jax.make_jaxpr(differentiate)(*args))


def test_logits_that_are_returned_stay_whole():
    assert "they are returned" in compare(Model((), aux="logits"), 2)
