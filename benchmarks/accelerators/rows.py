"""The steps that are compared, each with clip + AdamW. Every state is (params, opt_state).

The optimizer alone has four leaves of 8192 by 8192, with bf16 gradients. A whole step has 8
micro-batches of 4 rows of 512 tokens, with fp32 params for Optax, and bf16 params, masters and a
dynamic scale for ampgrad. Bytes ignore caches and arithmetic, so times are closer together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import ampgrad
from ampgrad.demo import settings, training
from ampgrad.demo.model import LanguageModel
from benchmarks.accelerators.transformer import Transformer
from benchmarks.measure import Step
from benchmarks.steps import (
    ADAMW,
    CLIPPED_ADAMW,
    WINDOW,
    make_lean,
    step_by_update,
    step_directly,
    wrap_in_multi_steps,
)

AXIS = settings.AXIS
ROWS = 4  # Of one micro-batch.
DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}
NO_SYNC_SOON = 10**6


class Row(NamedTuple):
    tx: Any
    step: Step
    dtype: Any = jnp.float32  # Of the params.
    calls: int = 1  # In one window.


class Table(NamedTuple):
    """Its first row is the peer, and `inputs` are those of a call, given the calls per window."""

    title: str
    rows: dict[str, Row]
    params: Any
    inputs: Callable[[int], Any]
    has_replicas: bool = False

    def mesh(self, devices: list[Any]) -> Mesh:
        return Mesh(np.array(devices if self.has_replicas else devices[:1]), (AXIS,))

    def launch(self, row: Row, mesh: Mesh) -> Step:
        return ampgrad.per_replica(row.step, mesh, AXIS) if self.has_replicas else row.step


def make_tables(side: int = 8192, model: Transformer = Transformer()) -> dict[str, Table]:  # noqa: B008
    """Makes every table. By default no leaf fits in on-chip memory, as in a real model."""
    params = [jax.ShapeDtypeStruct((side, side), jnp.float32)] * 4
    grads = [jax.ShapeDtypeStruct((side, side), jnp.bfloat16)] * 4

    def tokens(calls: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((ROWS * WINDOW // calls, model.context + 1), jnp.int32)

    size = sum(leaf.size for leaf in jax.tree.leaves(model.shapes()))
    whole = f"A {size / 1e6:.0f}M transformer, window of {WINDOW}"
    return {
        "single": Table("No accumulation", _list_single_steps(), params, lambda _: grads),
        "window": Table(f"Window of {WINDOW}", _list_windows(), params, lambda _: grads),
        "model": Table(whole, _list_whole_steps(model.loss), model.shapes(), tokens),
        "local": Table(
            "A step between syncs", _list_between_syncs(), params, lambda _: grads, True
        ),
        "sync": Table("A step with a sync", _list_syncs(), params, lambda _: grads, True),
    }


def make_demo_table() -> Table:
    """Makes the table for the step of `make demo`, with its own model, optimizer and sizes."""
    model, chosen = LanguageModel(), settings.Settings("fp16", 4, "adaptive", 8, seed=0)
    tx, rows = settings.make_optimizer(chosen), training.ROWS_PER_REPLICA

    def cast_loss(params: Any, rows: jax.Array) -> jax.Array:
        return model.loss(jax.tree.map(lambda param: param.astype(jnp.float16), params), rows)

    contenders = {
        "optax.microbatch": Row(CLIPPED_ADAMW, _step_by_microbatch(cast_loss, rows)),
        "the demo": Row(tx, _step_as_demo(tx, model.loss, chosen.window), jnp.float16),
    }
    batch = jax.ShapeDtypeStruct((chosen.window * rows, model.context + 1), jnp.int32)
    params = jax.eval_shape(lambda: model.init(0))
    return Table("The demo, between syncs", contenders, params, lambda _: batch, True)


def _list_ours(every: int) -> dict[str, Row]:
    tx = ampgrad.mixed_precision(CLIPPED_ADAMW, every=every)
    ways = {"apply_gradients": step_directly(tx), "update": step_by_update(tx)}
    return {
        f"{way}, {name} params": Row(tx, step, dtype, every)
        for way, step in ways.items()
        for name, dtype in DTYPES.items()
    }


def _watch(every: int, *more: str) -> Any:
    track = "weight", "grad_norm", "update_norm", *more
    return ampgrad.mixed_precision(ampgrad.skip_spikes(CLIPPED_ADAMW), every=every, track=track)


def _step_in_fp32(tx: Any) -> Step:
    return lambda state, grads: step_by_update(tx)(state, optax.tree.cast(grads, jnp.float32))


def _list_single_steps() -> dict[str, Row]:
    def select(state: Any, grads: Any) -> Any:
        """Steps and then selects, as the users of Flax's DynamicScale and of jmp do."""
        finite = jnp.array([jnp.isfinite(grad).all() for grad in jax.tree.leaves(grads)]).all()
        return optax.tree.where(finite, _step_in_fp32(CLIPPED_ADAMW)(state, grads), state)

    own_clip = optax.chain(ampgrad.clip_by_global_norm(1.0), ADAMW)
    options = {
        "ampgrad's clip": ampgrad.mixed_precision(own_clip),
        'check="result"': ampgrad.mixed_precision(CLIPPED_ADAMW, check="result"),
        "tracked, with skip_spikes": _watch(every=1),
        "8-bit state": make_lean(CLIPPED_ADAMW, 8),
        "4-bit state": make_lean(CLIPPED_ADAMW, 4),
        "average_params": ampgrad.mixed_precision(ampgrad.average_params(CLIPPED_ADAMW, 0.999)),
    }
    with_options = {
        f"{name}, bf16 params": _make_direct_row(tx, jnp.bfloat16) for name, tx in options.items()
    }
    return {"run, then select": Row(CLIPPED_ADAMW, select)} | _list_ours(1) | with_options


def _list_windows() -> dict[str, Row]:
    tx = wrap_in_multi_steps(CLIPPED_ADAMW, should_skip_update_fn=optax.skip_not_finite)
    watched = _watch(WINDOW, "noise_scale")
    return {
        "optax.MultiSteps": Row(tx, _step_in_fp32(tx), calls=WINDOW),
        **_list_ours(WINDOW),
        **{
            f"tracked, with skip_spikes, {name} params": _make_direct_row(watched, dtype, WINDOW)
            for name, dtype in DTYPES.items()
        },
    }


def _step_by_microbatch(loss: Any, rows: int) -> Step:
    """Makes Optax's unchecked step. It sums in the gradients' dtype, so it needs fp32 params."""
    mean = optax.microbatching.AccumulationType.MEAN
    differentiate = optax.microbatch(jax.grad(loss), 1, rows, mean)
    return lambda state, batch: step_by_update(CLIPPED_ADAMW)(state, differentiate(state[0], batch))


def _step_as_demo(tx: Any, loss: Any, window: int) -> Step:
    def step(state: Any, batch: Any) -> Any:
        named = {"params": state[0], "opt_state": state[1]}
        named, _ = training.make_step(tx, loss, window)(named, batch)
        return named["params"], named["opt_state"]

    return step


def _list_whole_steps(loss: Any) -> dict[str, Row]:
    peer = wrap_in_multi_steps(CLIPPED_ADAMW)
    single, windowed = (ampgrad.mixed_precision(CLIPPED_ADAMW, every=k) for k in (1, WINDOW))

    def with_multi_steps(state: Any, batch: Any) -> Any:
        return step_by_update(peer)(state, jax.grad(loss)(state[0], batch))

    def call_by_call(state: Any, batch: Any) -> Any:
        _, grads = ampgrad.value_and_grad(loss, state[1])(state[0], batch)
        return step_directly(windowed)(state, grads)

    return {
        "optax.microbatch": Row(CLIPPED_ADAMW, _step_by_microbatch(loss, ROWS)),
        "optax.MultiSteps": Row(peer, with_multi_steps, calls=WINDOW),
        f"microbatches={WINDOW}": Row(single, _step_as_demo(single, loss, WINDOW), jnp.bfloat16),
        f"every={WINDOW}": Row(windowed, call_by_call, jnp.bfloat16, WINDOW),
    }


def _make_direct_row(tx: Any, dtype: Any = jnp.float32, calls: int = 1) -> Row:
    return Row(tx, step_directly(tx), dtype, calls)


def _list_between_syncs() -> dict[str, Row]:
    inner = ampgrad.mixed_precision(CLIPPED_ADAMW)
    local = ampgrad.local_sgd(inner, AXIS, NO_SYNC_SOON)
    streaming = ampgrad.diloco(
        inner, AXIS, NO_SYNC_SOON, codec=ampgrad.quantize(4), fragments=4, delay=1, mix=0.5
    )
    return {
        "the bare optimizer": Row(CLIPPED_ADAMW, _step_in_fp32(CLIPPED_ADAMW)),
        "local SGD": _make_direct_row(local),
        "4-bit streaming DiLoCo": _make_direct_row(streaming),
        "local SGD, by update": Row(local, step_by_update(local)),
        "no syncs, bf16 params": _make_direct_row(inner, jnp.bfloat16),
        "4-bit streaming DiLoCo, bf16 params": _make_direct_row(streaming, jnp.bfloat16),
    }


def _list_syncs() -> dict[str, Row]:
    inner = ampgrad.mixed_precision(CLIPPED_ADAMW)
    four_bits = ampgrad.diloco(inner, AXIS, 1, codec=ampgrad.quantize(4))
    return {
        "DiLoCo": _make_direct_row(ampgrad.diloco(inner, AXIS, 1)),
        "DiLoCo, bf16 codec": _make_direct_row(ampgrad.diloco(inner, AXIS, 1, codec="bf16")),
        "DiLoCo, 4 bits": _make_direct_row(four_bits),
        "DiLoCo, 4 bits, by update": Row(four_bits, step_by_update(four_bits)),
    }
