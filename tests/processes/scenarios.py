"""Work on four devices, in one process or several. It returns what each process can read."""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType

import ampgrad
from ampgrad.demo import cluster
from tests.matrices.optimizers import muon
from tests.matrices.support import UNEVEN, draw, place
from tests.support import AXIS, INF, make_mesh, make_step, normal, stepped

PARAMS = {"w": normal(0, 4, 2).astype(jnp.bfloat16), "b": 0.0}
INNER = optax.adam(0.1)
OPTIMIZERS = {
    "all_reduce": ampgrad.mixed_precision(INNER, every=2, axis_name=AXIS),
    "local_sgd": ampgrad.adaptive_local_sgd(ampgrad.mixed_precision(INNER, every=2), AXIS, 2),
}
BATCHES = normal(1, 8, 16, 4)
OVERFLOWING = BATCHES.copy()
OVERFLOWING[3, -1] = INF  # On the last process only, in a window that ends with a sync.


def loss_fn(params, rows):
    return jnp.mean((rows @ params["w"] + params["b"] - 1) ** 2)


def own_rows(batch):
    return np.split(batch, jax.process_count())[jax.process_index()]


def gathered(tree):
    return multihost_utils.process_allgather(tree, tiled=True)


def replicas(name, mesh, folder):
    tx = OPTIMIZERS[name]

    def step(params, state, rows):
        loss, grads = ampgrad.value_and_grad(loss_fn, state)(params, rows)
        return make_step(tx)(params, state, grads, value=loss)

    def train(state, batches, per_process):
        for batch in batches:
            rows = own_rows(batch) if per_process else batch
            state = step(*state, ampgrad.split_batch(rows, mesh, AXIS, per_process=per_process))
        ampgrad.check_health(state[1])
        return state

    def report(params, state):
        mean = ampgrad.unreplicate(ampgrad.master_params(state, params), mean=True)
        return jax.device_get(mean) | gathered(ampgrad.metrics(state))

    step = jax.jit(ampgrad.per_replica(step, mesh, AXIS))
    initial = ampgrad.replicate((PARAMS, tx.init(PARAMS)), mesh, AXIS)
    halfway = train(initial, BATCHES[:3], per_process=False)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / name, halfway)
    other = make_mesh((2, 2), (AXIS, "model"))
    target = ampgrad.replicate(jax.eval_shape(lambda: (PARAMS, tx.init(PARAMS))), other, AXIS)
    return {
        "halfway": report(*halfway),
        "whole": report(*train(halfway, BATCHES[3:], per_process=True)),
        "resumed": report(*train(ampgrad.restore(folder / name, initial), BATCHES[3:], False)),
        "resized": report(*ampgrad.restore(folder / name, target, resize=True)),
        "overflow": report(*train(initial, OVERFLOWING, per_process=True)),
    }


def fsdp():
    mesh = make_mesh(axis_type=AxisType.Explicit)
    tx = ampgrad.mixed_precision(INNER, every=2, axis_name=AXIS, mesh=mesh)

    @jax.jit
    def step(params, state, rows):
        differentiate = ampgrad.value_and_grad(loss_fn, state)
        _, grads = ampgrad.per_replica(differentiate, mesh, AXIS, in_axes=(None, 0))(params, rows)
        return make_step(tx)(params, state, grads)

    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, {"w": jax.P(AXIS), "b": jax.P()})
        state = params, tx.init(params)
        for batch in OVERFLOWING:
            state = step(*state, ampgrad.split_batch(own_rows(batch), mesh, AXIS, per_process=True))
        masters = ampgrad.master_params(state[1], state[0])
    return gathered(masters) | jax.device_get(ampgrad.metrics(state[1]))


def whole_matrices():
    """Muon on stacks and single matrices. The second gradient overflows on the last process."""
    tx = ampgrad.mixed_precision(optax.chain(optax.clip_by_global_norm(1.0), muon()))
    shapes = UNEVEN | {"stack": (4, 16, 32)}
    params, *grads = (draw(seed, shapes, jnp.bfloat16) for seed in range(4))
    grads[1]["stack"] = grads[1]["stack"].at[-1, -1, -1].set(INF)
    mesh = make_mesh((2, 2), ("data", "model"))
    params, grads = place((params, grads), mesh, mesh.axis_names)
    shardings = ampgrad.state_shardings(tx, params, whole_matrices=True)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(functools.partial(stepped, tx, direct=True))
    for grad in grads:
        params, state = step(params, grad, state)
    return gathered(ampgrad.master_params(state, params))


def dropout():
    mesh = make_mesh()
    model = ampgrad.replicate(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mesh, AXIS)
    mask = ampgrad.per_replica(lambda model: model(jnp.ones(32)), mesh, AXIS)
    return gathered([mask(model), mask(model)])


def errors():
    found, mesh, own = [], make_mesh(), np.full(4, jax.process_index())
    for call in ampgrad.replicate, ampgrad.split_batch:
        try:
            call({"same": np.ones(4), "own": own}, mesh, AXIS)
        except ValueError as error:
            found.append(str(error))
    return found


def results(folder):
    return {
        "all_reduce": replicas("all_reduce", make_mesh(), folder),
        "local_sgd": replicas("local_sgd", make_mesh(axis_type=AxisType.Explicit), folder),
        "fsdp": fsdp(),
        "whole_matrices": whole_matrices(),
        "dropout": dropout(),
    }


if __name__ == "__main__":
    cluster.join()
    folder = Path(sys.argv[1])
    found = results(folder), errors()
    (folder / f"process{jax.process_index()}").write_bytes(pickle.dumps(found))
