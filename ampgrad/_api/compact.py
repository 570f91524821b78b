"""An optimizer whose state is decoded for each step, and coded again after it."""

# ruff: noqa: B008 (NumPy scalars are immutable)

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad._base import arguments, blocks, dtypes, fresh, memory, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._forms import compact
from ampgrad._forms.compact import Compaction, CompactState
from ampgrad._sharding import placement
from ampgrad._state.nesting import find_outermost_states, make_settings_error
from ampgrad._state.slots import get_kind
from ampgrad._step import matrices
from ampgrad._step.stack import Stack, make_concrete
from ampgrad._step.transformation import to_stack, to_transformation


def compact_state(
    inner: optax.GradientTransformation,
    bits: int | np.integer = np.int32(8),
    *,
    block_size: int | np.integer = np.int32(128),
    min_size: int | np.integer = np.int32(4096),
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Stores the state of `inner` in 16, 8 or 4 bits per value, in place of 32.

    It codes whatever is shaped like the params, such as Adam's moments. Each step decodes that,
    runs `inner` in fp32 and codes the result, and never holds the state in fp32. Rounding is
    random and unbiased, so a slow decay does not stall. A positive second moment never becomes 0.

    State that starts as a copy of the params, as in schedule-free optimizers, stays in fp32, and so
    do centred RMSProp's moments, whose difference needs all their bits. Another optimizer that
    takes the root of such a difference is refused. Complex and float64 leaves keep their type.
    `optax.tree.get` finds the codes, so read the moments from `inner_state`, which decodes them.

    `bits`, `block_size` and `min_size` take Python ints; their defaults are NumPy ints only so that
    `optax.inject_hyperparams` does not trace them.

    A block stays within a row, or within a column of a matrix shaped like an output layer, so a
    frequent token does not slow a rare one. Short rows thus take more memory: a quarter of a bit
    per value for 64 values. Within a block, 8 bits follow gradients down to about a billionth of
    the largest, and 4 bits to a thirteenth. A value with smaller ones moves more slowly than in
    fp32. To keep a leaf in fp32, give it its own optimizer with `optax.partition`.

    Blocks can depend on the mesh and cannot be split later, so place the params before `init`.
    `restore` and `adopt` move a state to other blocks or bits, which rounds it once. For a GPU,
    each large leaf takes about a second to compile.

    Args:
        inner: Any Optax transformation. Other wrappers may go inside or around this one.
        bits: 16, 8 or 4. Lion, Signum and AMSGrad magnify rounding noise, and so does an optimizer
            that multiplies or factorises matrices, as Muon does. Their moments get at least 8, and
            `memory_report` shows which.
        block_size: The most values that share one 16-bit scale. A block ends with its row or
            its shard. At most 65,536.
        min_size: Leaves with fewer values stay as they are.
        seed: Of the rounding. Replicas that take the same steps round with the same bits.

    Returns:
        The wrapped transformation.

    References:
        Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2021, arXiv:2110.02861.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.compact_state(optax.adamw(1e-3), bits=8)
        >>> tx = ampgrad.mixed_precision(tx, storage="remainder8")
        >>> params = jnp.ones((1024, 1024), jnp.bfloat16)
        >>> print(f"{ampgrad.memory_report(tx, params).total / params.size:.3f} bytes per param")
        3.031 bytes per param
    """
    compaction = Compaction(
        parse_bits("bits", bits),
        arguments.parse_static_integer("block_size", block_size, minimum=1, maximum=2**16),
        arguments.parse_static_integer("min_size", min_size, minimum=0),
        arguments.parse_integer("seed", seed, minimum=0),
        spared=1,
    )
    own = to_stack(inner, "inner")
    compacted = _Compacted(own.optimizer, compaction)
    optimizer = optax.GradientTransformationExtraArgs(compacted.init, compacted.update)
    return to_transformation(own._replace(optimizer=optimizer)) if own.kinds else optimizer


def parse_bits(name: str, bits: Any) -> int:
    if (bits := arguments.parse_static_integer(name, bits, minimum=1)) not in blocks.BITS:
        raise ValueError(f"{name}={bits} is not supported. Pass 16, 8 or 4.")
    return bits


@dataclasses.dataclass(frozen=True, eq=False)
class _Compacted:
    uncoded: optax.GradientTransformationExtraArgs
    compaction: Compaction

    def init(self, params: Tree) -> CompactState:
        params = jax.tree.map(make_concrete, params)
        arrays = {n: x for n, x in trees.name_leaves(params).items() if dtypes.is_inexact(x)}

        def init_plain(params: Tree) -> Tree:
            params = jax.tree.map(dtypes.widen, params)
            return placement.tie_state(params, fresh.init_state(self.uncoded, params))

        def init_untied(params: Tree) -> Tree:
            return self.uncoded.init(jax.tree.map(dtypes.widen, params))

        multiplied = {}
        if self.compaction.bits < 8:
            multiplied = matrices.try_to_find(Stack(self.uncoded), params).stack_axes
        state, formats, fields = self.compaction.choose_formats(
            init_untied, arrays, params, multiplied
        )
        _refuse_wrappers(state)

        @jax.jit(keep_unused=True)  # So that the state is never held in fp32, and keeps the mesh.
        def init_coded(arrays: Leaves) -> CompactState:
            state = init_plain(trees.replace_leaves(params, arrays))
            return compact.pack(state, formats, fields, self.compaction.seed)

        return placement.place_state(params, init_coded(arrays))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, CompactState]:
        if not compact.is_compact(state):
            raise make_settings_error("without compact_state")
        if not compact.has_bits(state, self.compaction.bits):
            raise make_settings_error(f"with other bits than {self.compaction.bits}")
        coded = compact.pair_codes(trees.name_leaves(state))
        integers = {
            name: jnp.zeros(jnp.shape(x), jnp.int32)
            for name, x in trees.name_leaves(updates).items()
            if not dtypes.is_inexact(x)
        }
        updates = trees.replace_leaves(
            updates, {n: x.astype(jnp.float32) for n, x in integers.items()}
        )
        updates, params = jax.tree.map(dtypes.widen, (updates, params))

        def step(updates: Tree, old: Tree) -> tuple[Tree, Tree]:
            result, new = self.uncoded.update(updates, old, params, **extra_args)
            _refuse_copies({name[1:] for name in coded}, new, params)
            return result, trees.cast_like(new, old)

        updates, new = compact.run_step(memory.fetch(state), step, updates)
        return trees.replace_leaves(updates, integers), trees.cast_like(new, state)


def _refuse_wrappers(state: Tree) -> None:
    if any(map(compact.is_compact, jax.tree.leaves(state, is_leaf=compact.is_compact))):
        raise ValueError("`inner` already contains compact_state, and only one may apply.")
    if hidden := find_outermost_states(state):
        raise ValueError(
            f"{get_kind(hidden[0]).name} is hidden inside compact_state by another "
            "transformation, so its state would be coded too. Put compact_state inside it."
        )


def _refuse_copies(coded: set[Name], state: Tree, params: Tree) -> None:
    """Refuses a step that puts the params themselves into a `coded` leaf of its state.

    L-BFGS starts its copy from zeros, so `init` cannot tell.
    """
    own = set(map(id, jax.tree.leaves(params)))
    if copies := sorted(
        n for n, x in trees.name_leaves(state).items() if n in coded and id(x) in own
    ):
        raise ValueError(
            f"The optimizer keeps a copy of the params in {'/'.join(copies[0])!r}, which short "
            "codes would ruin. Remove compact_state."
        )
