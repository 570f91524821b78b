"""A state whose stacks lie with their owners moves to other layouts and device counts.

Never change the folder `saved`, which `python -m tests.matrices.test_checkpoints` wrote.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import ampgrad
from benchmarks.common.shardings import get_shardings
from tests.matrices import optimizers
from tests.matrices.support import draw, place, summarize, train
from tests.support import ON_BOTH_MESHES, assert_close, make_mesh

SAVED = Path(__file__).parent.resolve() / "saved"
SHAPES = {"stack": (4, 4, 8), "one": (8, 4), "norm": (4,)}
TX = ampgrad.mixed_precision(optimizers.shampoo())
pytestmark = pytest.mark.slow


def resume(source, folder, mesh, whole_matrices):
    """Takes one step from the checkpoint in `source`, if any, and saves it in `folder`."""
    params, grads = place([draw(seed, SHAPES, jnp.bfloat16) for seed in range(2)], mesh)
    shardings = ampgrad.state_shardings(TX, params, whole_matrices=whole_matrices)
    target = params, jax.jit(TX.init, out_shardings=shardings)(params)
    params, state = ampgrad.restore(source, target) if source else target
    assert get_shardings((params, state)) == get_shardings(target)
    stepped = jax.jit(functools.partial(ampgrad.apply_gradients, TX))(grads, state, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, stepped)
    return stepped


@ON_BOTH_MESHES
def test_a_released_run_goes_on_in_rows_on_two_devices_and_then_on_four_owners(axis_type, tmp_path):
    two, four = (make_mesh((count,), ("data",), axis_type) for count in (2, 4))
    resume(SAVED, tmp_path / "rows", two, whole_matrices=False)
    found = resume(tmp_path / "rows", tmp_path / "owners", four, whole_matrices=True)
    params, grads = (draw(seed, SHAPES, jnp.bfloat16) for seed in range(2))
    assert_close(summarize(*found), summarize(*train(TX, params, [grads] * 3)), 1e-3, 2e-4)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    resume(None, SAVED, make_mesh((4,), ("data",)), whole_matrices=True)
    (SAVED / "commit_success.txt").write_text("")  # It holds the folder's absolute path.
