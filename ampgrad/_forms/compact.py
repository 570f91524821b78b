"""Trees whose large arrays are coded in blocks, as they are and as a checkpoint names them."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import Jaxpr

from ampgrad._base import blocks, dataflow, dtypes, gate, memory, noise, signs, tiling, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._sharding import layout
from ampgrad._state.slots import allow_pickling


@allow_pickling
class CompactState(NamedTuple):
    """A tree whose large arrays are coded in blocks. To the wrappers it is an optimizer's state."""

    rounding_seed: jax.Array  # Advances with each rounding.
    # For each field that has codes, under "scales." + its dotted path: a tree like that field,
    # with an `optax.MaskedNode` for each leaf that is not coded.
    block_scales: dict[str, Tree]
    coded_state: Tree  # With the codes in place of their arrays.


Stored = tuple[Any, ...]  # An array, or its codes and their scales.
# From gradients and a tree, a result and the next tree.
Step = Callable[[Tree, Tree], tuple[Tree, Tree]]

_SEED, _SCALES, _CODED = CompactState._fields
# The fewest bits for some of Optax's states, by how their types' names begin: not all are exported.
_LEAST_BITS = {
    # Centred RMSProp takes the root of `nu - mu**2`, which rounding would make negative.
    32: ("ScaleByRStdDev",),
    # These magnify rounding noise: by a sign, an orthogonal factor or a running maximum.
    8: ("Ema", "ScaleByLion", "Muon", "ScaleByAmsgrad"),
}


class Compaction(NamedTuple):
    bits: int
    block_size: int = 128
    min_size: int = 4096
    seed: Any = 0
    # For how many shards there is always room. Replicas with other meshes share local SGD's state.
    spared: int = tiling.SPARED_SHARDS

    def choose_format(self, leaf: Any, param: Any, is_annotated: bool) -> blocks.Format | None:
        """Returns the format in which to code `leaf`, or `None` if it stays as it is."""
        if not (dtypes.is_single(leaf) and jnp.ndim(leaf) and leaf.size >= max(self.min_size, 1)):
            return None
        known = layout.count_shards(param)
        hidden = math.lcm(_count_hidden_shards(param, is_annotated), self.spared)
        possible = tuple(map(math.lcm, known, (math.gcd(size, hidden) for size in leaf.shape)))
        return blocks.choose_format(leaf.shape, known, possible, self.bits, self.block_size)

    def choose_formats(
        self,
        init: Callable[[Tree], Tree],
        arrays: Leaves,
        params: Tree,
        multiplied: Collection[Name] = (),
    ) -> tuple[Tree, dict[Name, blocks.Format], set[Name]]:
        """Returns the abstract `init(params)`, the formats of what to code, and their fields.

        A leaf is coded if it has the shape of its param, among the floating `arrays`, and is no
        copy of it. Products magnify rounding noise, so that of a `multiplied` param gets 8 bits.
        """
        traced, state = jax.make_jaxpr(
            lambda x: init(trees.replace_leaves(params, x)), return_shape=True
        )(arrays)
        are_copies = dataflow.find_dependents(traced.jaxpr, [True] * len(arrays))
        owned, formats, fields = find_owners(state, trees.name_leaves(params)), {}, set()
        least, annotated = _find_least_bits(state), _find_annotated(params)
        for (name, leaf), is_copy in zip(trees.name_leaves(state).items(), are_copies, strict=True):
            param = arrays.get(owned[name]) if name in owned else None
            is_alike = param is not None and jnp.shape(param) == leaf.shape and not is_copy
            own = self._replace(
                bits=max(self.bits, least.get(name, 8 * (owned.get(name) in multiplied)))
            )
            if not is_alike or own.bits not in blocks.BITS:
                continue
            if form := own.choose_format(leaf, param, owned[name] in annotated):
                formats[name] = form
                fields.add(name[: len(name) - len(owned[name])])
        return state, formats, fields


def _count_hidden_shards(param: Any, is_annotated: bool) -> int:
    """Returns into how many shards any axis of `param` may be split without its type showing it."""
    sharding = getattr(jax.typeof(param) if is_traced(param) else param, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or mesh.empty:
        mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return tiling.SPARED_SHARDS if is_annotated else 1
    free = (size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return math.prod(free) if layout.find_hidden_axes(mesh) else 1


def _find_annotated(params: Tree) -> set[Name]:
    """Returns the params that Flax will shard by their boxes, which their scales inherit."""
    return _find_within(
        params, lambda x: hasattr(x, "get_partition_spec") or hasattr(x, "out_sharding")
    )


def _find_least_bits(state: Tree) -> dict[Name, int]:
    """Returns the fewest bits that a leaf may be coded in, for those that have such a limit."""
    return {
        name: bits
        for bits, prefixes in _LEAST_BITS.items()
        for name in _find_within(
            state, lambda x, prefixes=prefixes: type(x).__name__.startswith(prefixes)
        )
    }


def _find_within(tree: Tree, is_chosen: Callable[[Any], bool]) -> set[Name]:
    """Returns the names of the leaves under the chosen nodes."""
    chosen = jax.tree.map(lambda x: x if is_chosen(x) else None, tree, is_leaf=is_chosen)
    return set(trees.name_leaves(chosen))


def is_compact(node: Any) -> bool:
    return isinstance(node, CompactState)


def pack(
    tree: Tree, formats: Mapping[Name, blocks.Format], fields: set[Name], seed: Any
) -> CompactState:
    """Codes the leaves of `tree` that have `formats`, rounding to the nearest.

    `fields` are the subtrees that hold those leaves.
    """
    leaves = trees.name_leaves(tree)
    zero = lax.optimization_barrier(jnp.float32(0))  # Or XLA takes minutes to code constants.
    coded = {
        name: blocks.encode(dtypes.widen(leaves[name]) + zero, form, None)
        for name, form in formats.items()
    }

    def arrange_scales(root: jax.tree_util.KeyPath, field: Tree) -> Tree:
        def get_scales(path: jax.tree_util.KeyPath, _: Any) -> Any:
            name = trees.to_name(root + path)
            return coded[name][1] if name in coded else optax.MaskedNode()

        return jax.tree.map_with_path(get_scales, field)

    entries = jax.tree.leaves_with_path(
        tree, is_leaf=lambda path, _: trees.to_stored_name(path) in fields, is_leaf_takes_path=True
    )
    return CompactState(
        rounding_seed=noise.make_leaf_seed((), seed),
        block_scales={
            _to_key(trees.to_stored_name(root)): arrange_scales(root, field)
            for root, field in entries
            if trees.to_stored_name(root) in fields
        },
        coded_state=trees.replace_leaves(tree, {name: codes for name, (codes, _) in coded.items()}),
    )


def unpack(state: CompactState) -> Tree:
    leaves = trees.name_leaves(state)
    decoded = {
        codes[1:]: blocks.decode(*memory.fetch((leaves[codes], leaves[scales])))
        for codes, scales in pair_codes(leaves).items()
    }
    return trees.replace_leaves(state.coded_state, decoded)


def run_step(state: CompactState, step: Step, grads: Tree) -> tuple[Tree, Tree]:
    """Runs `step` on the decoded tree, and returns its result and the next tree, coded again.

    Three kernels read the next tree: those of the result, the scales and the codes. XLA would
    rather store it in fp32 than compute it for each, so each gets a run of its own, on scales that
    the compiler cannot tell to be the same.
    """
    tree, is_eager = unpack(state), not is_traced(state.rounding_seed)
    step = step if is_eager else jax.jit(step)  # Traced once.
    jaxpr = dataflow.try_trace(step, grads, tree)
    signed = _find_signed_in(jaxpr, grads, tree)
    if jaxpr:
        _refuse_differences(jaxpr, state, grads)
    equations = dataflow.walk_equations(jaxpr.eqns if jaxpr else [])
    has_callback = any(re.search("callback|debug", eqn.primitive.name) for eqn in equations)
    result, tree = step(grads, trees.clone_keys(tree))
    if is_eager or has_callback:
        return result, _repack(state, [tree] * 3, signed)

    def rerun(zero: jax.Array) -> Tree:
        def disguise(scales: jax.Array) -> jax.Array:
            words = lax.bitcast_convert_type(scales, zero.dtype)
            return lax.bitcast_convert_type(words ^ zero, scales.dtype)

        same = state._replace(block_scales=jax.tree.map(disguise, state.block_scales))
        return step(grads, trees.clone_keys(unpack(same)))[1]

    seed = state.rounding_seed
    zeros = [((seed * (seed + odd)) & 1).astype(jnp.int16) for odd in (1, 3)]  # Both are even.
    return result, _repack(state, [tree, *map(rerun, zeros)], signed)


def find_signed(step: Step, grads: Tree, tree: Tree) -> set[Name]:
    """Returns the leaves of `tree` that `step` can make negative.

    Any other may be a second moment.
    """
    return _find_signed_in(dataflow.try_trace(step, grads, tree), grads, tree)


def _find_signed_in(jaxpr: Jaxpr | None, grads: Tree, tree: Tree) -> set[Name]:
    """Returns what `find_signed` does, given the step's `jaxpr`.

    Its last results are the next tree's leaves.
    """
    if jaxpr is None:
        return set()
    names, follows = trees.name_leaves(tree), signs.flag_signed(jaxpr, len(jax.tree.leaves(grads)))
    return set(itertools.compress(names, follows[len(follows) - len(names) :]))


def _refuse_differences(jaxpr: Jaxpr, state: CompactState, grads: Tree) -> None:
    """Refuses a step that takes the root of a difference of coded leaves."""
    coded = {name[1:] for name in pair_codes(trees.name_leaves(state))}
    are_coded = [name in coded for name in trees.name_leaves(state.coded_state)]
    if signs.has_root_of_difference(jaxpr, [False] * len(jax.tree.leaves(grads)) + are_coded):
        raise ValueError(
            "The optimizer takes the root of a difference of its moments, which short codes would "
            "ruin. Remove compact_state."
        )


def _repack(state: CompactState, copies: list[Tree], signed: set[Name]) -> CompactState:
    """Returns `state` with the next tree coded in it, rounded at random.

    Of three equal `copies` of that tree, one gives the leaves that are not coded, one the scales
    and one the codes.
    """
    old, (for_scales, for_codes) = trees.name_leaves(state), map(trees.name_leaves, copies[1:])
    seed = old[(_SEED,)]
    new: Leaves = {(_SEED,): seed + 1}
    # Seeds that the CPU compiler cannot see let leaves of one shape share their kernels.
    seeds = gate.stage({codes: seed + noise.hash_name(codes[1:]) for codes in pair_codes(old)})
    for codes, scales in pair_codes(old).items():
        form, name = blocks.get_format(old[codes], old[scales]), codes[1:]
        new[scales] = blocks.find_scales(for_scales[name], form, name in signed)
        new[codes] = blocks.find_codes(for_codes[name], new[scales], form, seeds[codes])
    new = trees.cast_like(new, {name: old[name] for name in new})
    return trees.replace_leaves(state._replace(coded_state=copies[0]), new)


def unpack_all(tree: Tree) -> Tree:
    """Returns `tree`, with each compact state in it decoded."""
    return jax.tree.map(lambda x: unpack(x) if is_compact(x) else x, tree, is_leaf=is_compact)


def has_bits(tree: Tree, bits: int | None) -> bool:
    """Whether the codes in `tree` fit this setting. A few leaves have 8 bits in place of 4."""
    leaves = trees.name_leaves(tree)
    found = {blocks.get_bits(leaves[codes]) for codes in pair_codes(leaves)}
    return found <= (set() if bits is None else {bits, max(bits, 8)})


def name_field(scales: Name) -> str:
    """Returns the dotted path of the field that these `scales` belong to, such as `0.mu`."""
    return scales[scales.index(_SCALES) + 1].partition(".")[2]


def get_stored(tree: Tree) -> dict[Name, Stored]:
    """Returns the arrays that hold each leaf, by the name that it has once `tree` is decoded."""
    leaves = trees.name_leaves(tree)
    return {name: tuple(map(leaves.get, home)) for name, home in find_homes(leaves).items()}


def replace_stored(tree: Tree, new: dict[Name, Stored]) -> Tree:
    """Returns `tree` with `new` arrays, which are named as by `get_stored`."""
    home = find_homes(trees.name_leaves(tree))
    pairs = (pair for name, x in new.items() for pair in zip(home[name], x, strict=True))
    return trees.replace_leaves(tree, dict(pairs))


def load(held: dict[Name, Stored]) -> Leaves:
    return {name: blocks.decode(*x) if len(x) == 2 else x[0] for name, x in held.items()}


def store(
    held: dict[Name, Stored], values: Leaves, step: jax.Array, signed: Collection[Name] = ()
) -> dict[Name, Stored]:
    """Returns `held` with new `values` coded in it. Replicas with the same `step` round alike.

    The `signed` ones can be negative, and so can those whose old scales tell so.
    """
    seeds = noise.make_leaf_seeds((name for name in values if len(held[name]) > 1), step)

    def encode(name: Name, x: jax.Array) -> Stored:
        if name not in seeds:
            return (x,)
        is_signed = name in signed or blocks.can_be_negative(*held[name])
        form = blocks.get_format(*held[name])
        return blocks.encode(x, form, seeds[name], is_signed)

    return held | {name: trees.cast_like(encode(name, x), held[name]) for name, x in values.items()}


def find_homes(leaves: Leaves) -> dict[Name, tuple[Name, ...]]:
    """Returns the names of the arrays that hold each leaf, by its name once it is decoded."""
    states, scales = _find_states(leaves), pair_codes(leaves)
    hidden = {*scales.values(), *find_seeds(leaves)}

    def to_plain_name(name: Name) -> Name:
        return tuple(key for i, key in enumerate(name) if key != _CODED or name[:i] not in states)

    return {
        to_plain_name(name): (name, scales[name]) if name in scales else (name,)
        for name in leaves
        if name not in hidden
    }


def pair_codes(leaves: Leaves) -> dict[Name, Name]:
    """Returns the name of the scales by that of their codes, for all compact states in `leaves`."""
    found = {}
    for state in _find_states(leaves):
        depth = len(state)
        own = [name for name in leaves if name[:depth] == state]
        codes = {_to_key(x[depth + 1 :]): x for x in own if x[depth] == _CODED}
        found |= {codes[".".join(x[depth + 1 :])]: x for x in own if x[depth] == _SCALES}
    return found


def find_seeds(leaves: Leaves) -> list[Name]:
    """Returns the names of the rounding seeds.

    A checkpoint keeps no types, so compact states are known by these.
    """
    return [
        name
        for name, leaf in leaves.items()
        if _SEED in name[-2:] and getattr(leaf, "dtype", None) == jnp.uint32
    ]


def _find_states(leaves: Leaves) -> set[Name]:
    return {name[: name.index(_SEED)] for name in find_seeds(leaves)}


def _to_key(name: Name) -> str:
    """Returns the key of a field's scales.

    Unlike the field's own name, it hides nothing from `optax.tree.get`.
    """
    return ".".join(("scales", *name))
