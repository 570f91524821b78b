"""Restoring an Orbax checkpoint, after checking that it fits."""

import os
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from ampgrad import _compact, _wrappers
from ampgrad._base import arguments, dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints import folders, forms, options, weights
from ampgrad._checkpoints.resize import Resize, planned, resized
from ampgrad._sharding import processes
from ampgrad._wrappers import Wrappers

# For each leaf of an option, the name of its wrapper's state and its key there.
Options = dict[Name, tuple[Name, str]]
Target = TypeVar("Target")


def restore(
    path: str | os.PathLike[str],
    target: Target,
    *,
    resize: bool = False,
    only: Literal["params", "masters", "average"] | None = None,
) -> Target:
    """Restores a tree that Orbax saved, or raises an error that says how it differs from `target`.

    Orbax alone would cast other dtypes, and can drop replicas, without a word. State that can start
    from zeros, such as a window, may be new in `target`, or gone if it holds nothing. The state
    may also have other bits in `target`, from `compact_state`, `accumulator_dtype` and their like,
    or another `shard_state`; it is then converted on the host. With several processes, all call it.

    To serve a model, pass `only`, and leave the optimizer out of `target`. Its moments are then not
    read. For a `TrainState` the target is `{"params": params}`, with `"batch_stats"` if you need
    them. If you saved an NNX model under `"model"`, it is `{"model": nnx.state(model)}`. The model
    itself must be whole, but `None` in place of a subtree leaves that out.

    Args:
        path: The folder of an Orbax save, of a `CheckpointManager`'s step, or of one of their
            items.
        target: Arrays or `jax.ShapeDtypeStruct`s with the wanted structure, dtypes and shardings.
        resize: Whether the number of replicas may differ. With more, each saved replica is
            copied. With fewer, neighbours are averaged, even params that `mask` keeps local. An
            open window keeps all its gradients. With `only`, a target that has no replica axis
            gets the mean of the replicas that are finite.
        only: Which weights to restore without the rest of the run: the `"params"` as they were
            saved, the `"masters"` as from `master_params`, or the `"average"` as from
            `averaged_params`. Floating arrays are then cast to the dtypes of `target`.

    Returns:
        A tree like `target` that holds the saved values.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The checkpoint does not fit `target`, or holds several trees.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, orbax.checkpoint as ocp, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> with ocp.StandardCheckpointer() as checkpointer:
        ...     checkpointer.save(f"{folder.name}/saved", {"w": jnp.array([1.0, 3.0, 5.0, 7.0])})
        >>> print(ampgrad.restore(f"{folder.name}/saved", {"w": jnp.zeros(2)}, resize=True)["w"])
        [2. 6.]

        A server takes the fp32 masters of a run, and needs no optimizer for that:

        >>> import optax
        >>> tx, params = ampgrad.mixed_precision(optax.adam(0.001)), jnp.ones(1, jnp.bfloat16)
        >>> params, opt_state = ampgrad.apply_gradients(tx, jnp.ones(1), tx.init(params), params)
        >>> with ocp.StandardCheckpointer() as checkpointer:
        ...     checkpointer.save(f"{folder.name}/run", {"params": params, "opt_state": opt_state})
        >>> target = {"params": jax.ShapeDtypeStruct((1,), jnp.float32)}
        >>> print(ampgrad.restore(f"{folder.name}/run", target, only="masters")["params"])
        [0.999]
        >>> folder.cleanup()
    """
    import orbax.checkpoint as ocp  # Importing it takes a second, which other users are spared.

    resize = arguments.boolean("resize", resize)
    kind = None if only is None else arguments.one_of("only", only, weights.KINDS)
    folder = folders.tree_folder(path)
    abstract = names.stored_leaves(jax.tree.map(_abstract, target))
    stored: Any = ocp.StandardCheckpointHandler().metadata(folder).tree
    if kind:
        leaves = _weights(path, folder, stored, target, abstract, kind, resize)
    else:
        leaves = _whole(path, folder, stored, target, abstract, resize)
    return jax.tree.map_with_path(
        lambda path, like: _as_movable(leaves[trees.path_name(path)], like), target
    )


def _whole(
    path: Any, folder: Any, stored: Tree, target: Tree, abstract: Leaves, resize: bool
) -> Leaves:
    saved, states = names.stored_leaves(stored), _wrappers.find(target)
    wanted = {name: _as_stored(leaf) for name, leaf in names.stored_leaves(target).items()}
    in_form, known_as = abstract, names.leaf_names(target)
    converts, one_row = forms.must_convert(saved, wanted), forms.share_one_state(saved, wanted)
    if converts:
        homes = _compact.homes(wanted)
        saved, wanted, abstract = (
            forms.plain_shapes(leaves, one_row=one_row) for leaves in (saved, wanted, abstract)
        )
        known_as = {n: n if known_as[homes[n][0]] == homes[n][0] else n[:-1] for n in wanted}
    dropped, added = _changed_options(saved, wanted, states)
    saved = {name: leaf for name, leaf in saved.items() if name not in dropped}
    wanted = {name: leaf for name, leaf in wanted.items() if name not in added}
    flags = {name: False for name in wanted if _is_shared_flag(saved.get(name), abstract[name])}
    wanted, requested = wanted | flags, abstract | flags

    plan = planned(saved, wanted, states)
    if found := _misfits(saved, wanted, plan):
        raise _misfit_error(path, names.summary(found), _advice(stored, target))
    if plan and not resize:
        raise ValueError(
            f"Checkpoint {os.fspath(path)} has {plan.before} replicas, and the target has "
            f"{plan.after}. Pass resize=True to merge or copy them."
        )

    if plan or converts:
        read = _on_host(folder, stored, names.stored_leaves(stored))
    else:
        read = _read(folder, stored, requested | _to_check(stored, dropped))
    leaves = forms.plain(read, one_row=one_row) if converts else read
    _require_no_loss(path, leaves, dropped)
    leaves = {name: leaves[name] for name in wanted}
    if plan or converts:
        leaves = _with_keys(leaves, abstract)
        leaves = resized(leaves, plan, states, known_as) if plan else leaves
        if converts:  # What starts from zeros may have codes or shares too.
            leaves |= {
                n: np.full(abstract[n].shape, options.first_value(n), abstract[n].dtype)
                for n in added
            }
            leaves, added = forms.converted(leaves, in_form, read), {}
        places = in_form | flags
        leaves = {name: _placed(leaf, places[name]) for name, leaf in leaves.items()}
    leaves |= {name: _filled(abstract[name], options.first_value(name)) for name in added}
    return leaves | {name: _filled(abstract[name], leaves[name]) for name in flags}


def _weights(
    path: Any, folder: Any, stored: Tree, target: Tree, abstract: Leaves, kind: str, resize: bool
) -> Leaves:
    saved = names.stored_leaves(stored)
    wanted = {name: _as_stored(leaf) for name, leaf in abstract.items()}
    try:
        sources, replicas = weights.select(stored, target, wanted, kind)
    except weights.MisfitError as error:
        raise _misfit_error(path, *error.args) from None
    if replicas and not resize:
        raise ValueError(
            f"Checkpoint {os.fspath(path)} has {replicas} replicas, and the target has no replica "
            "axis. Pass resize=True for their mean."
        )

    parts = {part: abstract[name] for name, source in sources.items() for part in source}
    if replicas:
        read = _on_host(folder, stored, parts)
    else:
        read = _read(folder, stored, {n: _as_saved(x, saved[n]) for n, x in parts.items()})
    leaves = {name: weights.join(*map(read.pop, source)) for name, source in sources.items()}
    if replicas:
        leaves = weights.merge(leaves, wanted, replicas, names.leaf_names(target))
        leaves = _with_keys(leaves, abstract)
    return {n: _placed(weights.cast(n, leaves.pop(n), x), x) for n, x in abstract.items()}


def _as_saved(like: Any, saved: Any) -> Any:
    """A float is read in the dtype that it was saved in, and cast afterwards."""
    if not (dtypes.is_inexact(like) and hasattr(like, "shape")):
        return like
    if isinstance(like, jax.ShapeDtypeStruct):
        return like.update(dtype=jax.dtypes.canonicalize_dtype(saved.dtype))
    return _blank(saved)


def _is_shared_flag(saved: Any, wanted: Any) -> bool:
    """An optimizer may assign a Python boolean to its state, which then has no replica axis."""
    import orbax.checkpoint as ocp

    is_number = isinstance(saved, ocp.metadata.ScalarMetadata)
    return is_number and saved.dtype == bool and hasattr(wanted, "dtype") and wanted.dtype == bool


def _changed_options(saved: Leaves, wanted: Leaves, states: Wrappers) -> tuple[Options, Options]:
    """The leaves of the options that were turned off, and of those turned on, that can be."""
    dropped, added = {}, {}
    for state in states:
        old, new = (_wrappers.own_leaves(leaves, state) for leaves in (saved, wanted))
        for key in filter(options.starts_at_zero, _wrappers.option_keys({*old, *new})):
            before, after = (names.under(own, ("options", key)) for own in (old, new))
            is_recut = key in options.PER_FRAGMENT and _last_sizes(before) != _last_sizes(after)
            if old and (is_recut or not (before and after)):
                prefix = (*state, "options", key)
                dropped |= dict.fromkeys(names.prefixed(prefix, before), (state, key))
                added |= dict.fromkeys(names.prefixed(prefix, after), (state, key))
    return dropped, added


def _last_sizes(leaves: Leaves) -> list[tuple[int, ...]]:
    return [np.shape(leaf)[-1:] for leaf in leaves.values()]


def _require_no_loss(path: Any, leaves: Leaves, dropped: Options) -> None:
    for state, key in sorted(set(dropped.values())):
        if lost := options.loss(key, names.unboxed(_wrappers.own_leaves(leaves, state), ())):
            raise _misfit_error(
                path,
                f"it holds {lost.what}, which the target has no place for",
                f"Restore it with the old settings. {lost.remedy}, or move over with "
                f"ampgrad.adopt(..., discard={lost.part!r}).",
            )


def _to_check(stored: Tree, dropped: Options) -> Leaves:
    saved = names.stored_leaves(stored)
    return {
        n: _blank(saved[n]) for n, (_, key) in dropped.items() if options.is_judged_by_value(key)
    }


def _blank(saved: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), saved.dtype), saved.shape)


def _only(stored: Tree, leaves: Leaves) -> Tree:
    """Orbax reads nothing in the place of a placeholder."""
    import orbax.checkpoint as ocp

    return jax.tree.map_with_path(
        lambda path, _: leaves.get(trees.path_name(path), ocp.PLACEHOLDER), stored
    )


def _read(folder: Any, stored: Tree, requested: Leaves) -> Leaves:
    """Straight onto the target's devices."""
    import orbax.checkpoint as ocp

    item = _only(stored, requested)
    args = ocp.args.PyTreeRestore(item, ocp.checkpoint_utils.construct_restore_args(item))
    with ocp.PyTreeCheckpointer() as checkpointer:
        return names.stored_leaves(checkpointer.restore(folder, args=args))


def _on_host(folder: Any, stored: Tree, requested: Iterable[Name]) -> Leaves:
    import orbax.checkpoint as ocp

    item = _only(stored, dict.fromkeys(requested, 0))
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored)
    with ocp.PyTreeCheckpointer() as checkpointer:
        args = ocp.args.PyTreeRestore(item, as_numpy)
        return names.stored_leaves(checkpointer.restore(folder, args=args))


def _as_movable(leaf: Any, like: Any) -> Any:
    """Orbax pins each array to its device, from where `jit` would not move it onto a mesh."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf.sharding, NamedSharding):
        return leaf
    if getattr(like, "committed", False) or len(leaf.devices()) > 1:
        return leaf
    if dtypes.is_key(leaf):
        data = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jnp.asarray(np.asarray(leaf))


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_concrete(leaf.sharding))


def _concrete(sharding: Sharding | None) -> Sharding:
    """Without one, Orbax would use the devices that saved the array, which may be gone."""
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if mesh.abstract_mesh == sharding.mesh and not mesh.empty:
            return NamedSharding(mesh, sharding.spec)
        if not sharding.mesh.empty:
            raise ValueError(
                "target is sharded over an abstract mesh, as from jax.eval_shape. Call restore "
                "under jax.set_mesh(mesh)."
            )
        sharding = None
    return sharding or jnp.zeros(()).sharding


def _as_stored(leaf: Any) -> Any:
    if not dtypes.is_key(leaf):
        return leaf
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))


def _misfits(saved: Leaves, wanted: Leaves, plan: Resize | None) -> list[str]:
    found = [] if plan else names.differences(saved, wanted, "the target")
    for name, leaf in wanted.items():
        # Only arrays have a storage layout; Python numbers have no dtype to keep.
        is_array = hasattr(leaf, "dtype") and getattr(saved.get(name), "storage", None)
        if is_array and saved[name].dtype != leaf.dtype:
            found.append(f"{names.shown(name)} is saved as {saved[name].dtype}, not {leaf.dtype}")
    return found


def _misfit_error(path: Any, problem: str, advice: str) -> ValueError:
    return ValueError(f"Checkpoint {os.fspath(path)} does not fit the target: {problem}. {advice}")


def _advice(stored: Tree, target: Tree) -> str:
    had, has = _wrappers.described(stored), _wrappers.described(target)
    if has and not had:
        return (
            "It is from a plain optimizer: restore it with that optimizer's state as the target, "
            "and pass the result to ampgrad.adopt."
        )
    if had and not has and names.stored_leaves(target).keys() < names.stored_leaves(stored).keys():
        return "To restore the weights without the optimizer, pass only='params'."
    if had != has:
        return (
            f"Its optimizer had {', '.join(had)}; the target's has {', '.join(has) or 'no wrapper'}"
            ". Use the same, or restore with the old one and move over with ampgrad.adopt."
        )
    advice = "Build the target from the same model, dtypes and optimizer."
    return advice + " To change a wrapper's settings, move over with ampgrad.adopt." * bool(has)


def _with_keys(leaves: Leaves, abstract: Leaves) -> Leaves:
    return leaves | {
        name: jax.random.wrap_key_data(leaf, dtype=abstract[name].dtype)
        for name, leaf in leaves.items()
        if dtypes.is_key(abstract[name])
    }


def _placed(leaf: Any, like: Any) -> Any:
    if isinstance(like, jax.ShapeDtypeStruct):
        return processes.placed(leaf, like.sharding)
    return type(like)(leaf) if isinstance(like, int | float) else leaf


def _filled(like: Any, number: Any) -> Any:
    if not isinstance(like, jax.ShapeDtypeStruct):
        return np.full_like(like, number)
    shard = np.full(like.sharding.shard_shape(like.shape), number, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: shard.copy())
