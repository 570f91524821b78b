"""Each process of a cluster traces the step itself, so all must get the same program."""

import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import ampgrad
from ampgrad.demo.launcher import Launcher
from tests.matrices.optimizers import muon
from tests.matrices.support import UNEVEN, draw, place
from tests.support import finish, make_mesh


@pytest.mark.slow
def test_the_program_does_not_depend_on_the_hashes_of_the_params_names():
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with Launcher(cwd=Path(__file__).parents[2], **pipes) as launcher:
        command = "-m", "tests.matrices.test_processes"
        processes = [launcher.start(command, PYTHONHASHSEED=seed) for seed in "12"]
        first, second = (finish(process)[0].splitlines() for process in processes)
    assert any("manual_computation" in line for line in first)
    assert first == second


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    shapes = UNEVEN | dict.fromkeys("qkvo", (4, 16, 16))
    params = place(draw(0, shapes, jnp.bfloat16), make_mesh((4,), ("data",)))
    tx = ampgrad.mixed_precision(muon())
    step = jax.jit(ampgrad.apply_gradients, static_argnums=0)
    print(step.lower(tx, params, tx.init(params), params).as_text())
