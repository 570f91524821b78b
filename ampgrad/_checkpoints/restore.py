"""Restoring an Orbax checkpoint, after checking that it fits."""

import os
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from ampgrad._base import arguments, dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints import carry, folders, numbers, weights
from ampgrad._checkpoints.folders import Checkpoint
from ampgrad._checkpoints.resize import (
    Resize,
    apply_resize,
    find_sync_counter,
    plan_resize,
    read_replica_axes,
)
from ampgrad._forms import compact, plain
from ampgrad._replicas import keys
from ampgrad._sharding import processes
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import Like, Option, Place
from ampgrad._sync import local

# For each leaf of an option, the name of its wrapper's state, and the option.
Options = dict[Name, tuple[Name, Option]]
Target = TypeVar("Target")


def restore(
    path: str | os.PathLike[str],
    target: Target,
    *,
    resize: bool = False,
    only: Literal["params", "masters", "average", "anchor"] | None = None,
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

    New bounds on the loss scale apply when it next moves. A resize reads the whole checkpoint into
    each process's host memory, and gives keys new streams. It deals local params out with their
    state, as from shape `(4, 8, ...)` to `(2, 16, ...)`. With data parallelism inside local SGD,
    another number of groups starts from the mean of all, and `average=False` needs a save from
    between two windows.

    Args:
        path: The folder of an Orbax save, of a `CheckpointManager`'s step, or of one of their
            items. Several items of a step are one dict, of which `target` may leave some out.
        target: Arrays or `jax.ShapeDtypeStruct`s with the wanted structure, dtypes and shardings.
        resize: Whether the number of replicas may differ. With more, each saved replica is
            copied. With fewer, neighbours are averaged as by `unreplicate`. An open window keeps
            all its gradients. Params that `mask` keeps local are not averaged: give each replica
            more of them in `target`. With `only`, a target that has no replica axis gets the mean.
        only: Which weights to restore without the rest of the run: the `"params"` as they were
            saved, the `"masters"` as from `master_params`, the `"average"` as from
            `averaged_params`, or the `"anchor"` as from `anchor_params`, which needs no `resize`.
            Floating arrays are then cast to the dtypes of `target`.

    Returns:
        A tree like `target` that holds the saved values.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The checkpoint does not fit `target`.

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
    resize = arguments.parse_boolean("resize", resize)
    kind = None if only is None else arguments.parse_choice("only", only, weights.KINDS)
    checkpoint, place = folders.open_checkpoint(
        path, names.name_stored_leaves(target), kind in weights.KINDS[1:]
    )
    nested = {place[0]: target} if place else target
    abstract = names.name_stored_leaves(jax.tree.map(_to_abstract, nested))
    resize = resize or kind == "anchor"
    unshared = {place + name for name in _find_local(path, target)} if resize else set()
    if kind:
        leaves = _restore_weights(path, checkpoint, nested, abstract, kind, resize, unshared)
    else:
        leaves = _restore_whole(path, checkpoint, nested, abstract, resize, unshared)
    return jax.tree.map_with_path(
        lambda path, like: _as_movable(leaves[place + trees.to_stored_name(path)], like), target
    )


def _find_local(path: Any, target: Tree) -> set[Name]:
    """Returns the leaves that the saved state keeps local.

    It may be in another item of the step.
    """
    step, place = folders.open_checkpoint(path, names.name_stored_leaves(target), with_all=True)
    found = local.find(names.add_prefix(place, trees.name_leaves(target)), step.stored)
    return {name[len(place) :] for name in found}


def _restore_whole(
    path: Any,
    checkpoint: Checkpoint,
    target: Tree,
    abstract: Leaves,
    resize: bool,
    unshared: set[Name],
) -> Leaves:
    """Returns all of the target's leaves, resized and converted as it asks."""
    stored = checkpoint.stored
    saved, states = names.name_stored_leaves(stored), finding.find(target)
    wanted = {name: _as_stored(leaf) for name, leaf in names.name_stored_leaves(target).items()}
    in_form, known_as = abstract, names.map_stored_names(target)
    converts, one_row = plain.must_convert(saved, wanted), plain.have_one_state(saved, wanted)
    homes = compact.find_homes(wanted)
    if converts:
        saved, wanted, abstract = (
            plain.to_plain_shapes(leaves, one_row=one_row) for leaves in (saved, wanted, abstract)
        )
        known_as = {n: n if known_as[homes[n][0]] == homes[n][0] else n[:-1] for n in wanted}
    dropped, added = _find_changed_options(saved, wanted, states)
    saved = {name: leaf for name, leaf in saved.items() if name not in dropped}
    wanted = {name: leaf for name, leaf in wanted.items() if name not in added}
    loose = {name for name in wanted if _is_loose(saved.get(name), abstract[name])}
    # An optimizer may assign a Python boolean to its state, which then has no replica axis.
    wanted |= {n: False for n in loose if _is_number(saved[n]) and saved[n].dtype == bool}

    if finding.find_at(states, Place.SYNC):  # Its mask holds from now on.
        unshared = local.find(set(known_as.values()), target)
    plan = plan_resize(
        saved, wanted, states, {name for name in wanted if known_as[name] in unshared}
    )
    if found := _list_misfits(saved, wanted, plan):
        raise _make_misfit_error(path, names.summarize(found), _advise(stored, target))
    if plan and not resize:
        raise ValueError(
            f"Checkpoint {os.fspath(path)} has {plan.before} replicas, and the target has "
            f"{plan.after}. Pass resize=True to merge or copy them."
        )

    if not plan:
        _require_same_groups(path, checkpoint, in_form, states)
    for name, like in in_form.items():
        if isinstance(like, jax.ShapeDtypeStruct):
            numbers.require_held(name, like.dtype)

    if plan or converts:
        read = checkpoint.read_on_host(names.name_stored_leaves(stored))
    else:
        arrays = {name: abstract[name] for name in wanted if name not in loose}
        read = checkpoint.read(
            arrays | _request_evidence(stored, dropped)
        ) | checkpoint.read_on_host(loose)
    leaves = plain.to_plain(read, one_row=one_row) if converts else read
    _require_no_loss(path, leaves, dropped, states)
    given = {name: _from_number(name, leaves[name], abstract[name]) for name in loose}
    leaves = {name: leaves[name] for name in wanted if name not in loose}
    if plan or converts:
        leaves = _wrap_keys(leaves, abstract)
        if plan:
            stacked = {known_as[name]: x for name, x in leaves.items() if name in plan.leaves}
            # The values of the target's keys show which are meant to be shared.
            like = {known_as[name]: x for name, x in abstract.items()}
            like |= {
                n: x for n, x in trees.name_leaves(target).items() if keys.is_key(n, x, lead=1)
            }
            new = apply_resize(stacked, like, plan, states, unshared)
            leaves |= {name: new[known_as[name]] for name in plan.leaves}
        if converts:  # What starts from zeros may have codes or shares too.
            leaves |= {
                n: np.full(abstract[n].shape, option.starts_at, abstract[n].dtype)
                for n, (_, option) in added.items()
            }
            leaves, added = plain.from_plain(leaves, in_form, read), {}
        leaves = {name: _place(leaf, in_form[name]) for name, leaf in leaves.items()}
    leaves |= {n: _fill(abstract[n], option.starts_at) for n, (_, option) in added.items()}
    return leaves | {homes[name][0] if converts else name: x for name, x in given.items()}


def _require_same_groups(
    path: Any, checkpoint: Checkpoint, abstract: Leaves, states: Wrappers
) -> None:
    """Refuses to put replicas that differ on a data-parallel axis, where they would never meet."""
    if (name := find_sync_counter(abstract, states)) is None:
        return
    old, new = (
        read_replica_axes(x[name]) for x in (names.name_stored_leaves(checkpoint.stored), abstract)
    )
    if len(old) > 1 and new and new != old and dict(new).keys() <= dict(old).keys():
        synced = checkpoint.read_on_host([name])[name]
        if 1 < synced.max() < len(synced):
            raise _make_misfit_error(
                path,
                f"its replicas form groups as in {dict(old)}, and the target's as in {dict(new)}",
                "Restore it onto one replica with resize=True, then unreplicate and replicate it.",
            )


def _restore_weights(
    path: Any,
    checkpoint: Checkpoint,
    target: Tree,
    abstract: Leaves,
    kind: str,
    resize: bool,
    unshared: set[Name],
) -> Leaves:
    """Returns the target's leaves from one `kind` of saved weights."""
    saved = names.name_stored_leaves(checkpoint.stored)
    wanted = {name: _as_stored(leaf) for name, leaf in abstract.items()}
    try:
        sources, replicas = weights.select(checkpoint, target, wanted, kind)
    except weights.MisfitError as error:
        raise _make_misfit_error(path, *error.args) from None
    if replicas and not resize:
        raise ValueError(
            f"Checkpoint {os.fspath(path)} has {replicas} replicas, and the target has no replica "
            "axis. Pass resize=True for their mean."
        )

    loose = {name for name, x in abstract.items() if _is_loose(saved[sources[name].weight], x)}
    arrays, on_host = {}, {}
    for name, source in sources.items():
        for part in source.parts:
            dtype = saved[part].dtype or bool  # A string has none.
            is_wide = jax.dtypes.canonicalize_dtype(dtype) != dtype
            if replicas or name in loose or is_wide or part == source.fraction:
                on_host[part] = None
            else:
                arrays[part] = _as_saved(abstract[name], saved[part])
    read = checkpoint.read(arrays) | checkpoint.read_on_host(on_host)
    leaves = {name: weights.join(source, read) for name, source in sources.items()}
    if replicas:
        leaves = weights.merge(leaves, wanted, names.map_stored_names(target), unshared)
        leaves = _wrap_keys(leaves, abstract)
    return {
        name: _from_number(name, leaves.pop(name), like)
        if name in loose
        else _place(weights.cast(name, leaves.pop(name), like), like)
        for name, like in abstract.items()
    }


def _as_saved(like: Any, saved: Any) -> Any:
    """Returns what to ask Orbax for. A float is read in its saved dtype, and cast afterwards."""
    if not (dtypes.is_inexact(like) and hasattr(like, "shape")):
        return like
    if isinstance(like, jax.ShapeDtypeStruct):
        return like.update(dtype=saved.dtype)
    return _make_blank(saved)


def _is_number(saved: Any) -> bool:
    import orbax.checkpoint as ocp

    return isinstance(saved, ocp.metadata.ScalarMetadata)


def _is_loose(saved: Any, like: Any) -> bool:
    """Whether either side is a Python number, so that no dtypes can be compared."""
    is_scalar = isinstance(like, np.number)
    return saved is not None and (_is_number(saved) or numbers.is_number(like) or is_scalar)


def _from_number(name: Name, saved: Any, like: Any) -> Any:
    if numbers.is_number(like):
        return numbers.as_number(saved, like)
    return _fill(like, numbers.cast_exactly(name, saved, like.dtype, "the target"))


def _find_changed_options(
    saved: Leaves, wanted: Leaves, states: Wrappers
) -> tuple[Options, Options]:
    """Returns the leaves of the options that were turned off, and of those that were turned on."""
    dropped, added = {}, {}
    for state, kind in states.items():
        old, new = (finding.select_own(leaves, state) for leaves in (saved, wanted))
        for option in (x for x in kind.options if old and x.starts_at is not None):
            before, after = (names.select_under(own, option.path) for own in (old, new))
            is_recut = option.like is Like.FRAGMENTS and _list_last_sizes(
                before
            ) != _list_last_sizes(after)
            if is_recut or option.like is Like.RECORD or not (before and after):
                dropped |= dict.fromkeys(
                    names.add_prefix(state + option.path, before), (state, option)
                )
                added |= dict.fromkeys(
                    names.add_prefix(state + option.path, after), (state, option)
                )
    return dropped, added


def _list_last_sizes(leaves: Leaves) -> list[tuple[int, ...]]:
    return [np.shape(leaf)[-1:] for leaf in leaves.values()]


def _require_no_loss(path: Any, leaves: Leaves, dropped: Options, states: Wrappers) -> None:
    for state, option in dict.fromkeys(dropped.values()):
        if lost := carry.find_loss(option, names.unbox(finding.select_own(leaves, state), ())):
            raise _make_misfit_error(
                path,
                f"it holds {lost.what}, which the target has no place for",
                f"Restore it with the old settings. {lost.remedy}, or move over with "
                f"ampgrad.adopt(..., discard={option.discard or states[state].discard!r}).",
            )


def _request_evidence(stored: Tree, dropped: Options) -> Leaves:
    """Returns blanks for the dropped leaves whose own values tell whether anything is lost."""
    saved = names.name_stored_leaves(stored)
    return {
        n: _make_blank(saved[n]) for n, (_, x) in dropped.items() if x.loss and not x.loss.shown_by
    }


def _make_blank(saved: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), saved.dtype), saved.shape)


def _as_movable(leaf: Any, like: Any) -> Any:
    """Unpins an array from the device that Orbax put it on, so that `jit` can move it to a mesh."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf.sharding, NamedSharding):
        return leaf
    if getattr(like, "committed", False) or len(leaf.devices()) > 1:
        return leaf
    if dtypes.is_key(leaf):
        data = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jnp.asarray(np.asarray(leaf))


def _to_abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_to_concrete(leaf.sharding))


def _to_concrete(sharding: Sharding | None) -> Sharding:
    """Returns a sharding over real devices.

    Without one, Orbax would use the devices that saved the array, which may be gone.
    """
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


def _list_misfits(saved: Leaves, wanted: Leaves, plan: Resize | None) -> list[str]:
    found = [] if plan else names.list_differences(saved, wanted, "the target")
    for name, leaf in wanted.items():
        # Only arrays have a storage layout; Python numbers have no dtype to keep.
        is_array = hasattr(leaf, "dtype") and getattr(saved.get(name), "storage", None)
        if is_array and saved[name].dtype != leaf.dtype:
            found.append(f"{names.show(name)} is saved as {saved[name].dtype}, not {leaf.dtype}")
    return found


def _make_misfit_error(path: Any, problem: str, advice: str) -> ValueError:
    return ValueError(f"Checkpoint {os.fspath(path)} does not fit the target: {problem}. {advice}")


def _advise(stored: Tree, target: Tree) -> str:
    had, has = (list(finding.describe(tree)) for tree in (stored, target))
    if has and not had:
        return (
            "It is from a plain optimizer: restore it with that optimizer's state as the target, "
            "and pass the result to ampgrad.adopt."
        )
    if (
        had
        and not has
        and names.name_stored_leaves(target).keys() < names.name_stored_leaves(stored).keys()
    ):
        return "To restore the weights without the optimizer, pass only='params'."
    if had != has:
        return (
            f"Its optimizer had {', '.join(had)}; the target's has {', '.join(has) or 'no wrapper'}"
            ". Use the same, or restore with the old one and move over with ampgrad.adopt."
        )
    advice = "Build the target from the same model, dtypes and optimizer."
    return advice + " To change a wrapper's settings, move over with ampgrad.adopt." * bool(has)


def _wrap_keys(leaves: Leaves, abstract: Leaves) -> Leaves:
    return leaves | {
        name: jax.random.wrap_key_data(leaf, dtype=abstract[name].dtype)
        for name, leaf in leaves.items()
        if dtypes.is_key(abstract[name])
    }


def _place(leaf: Any, like: Any) -> Any:
    return processes.place(leaf, like.sharding) if isinstance(like, jax.ShapeDtypeStruct) else leaf


def _fill(like: Any, number: Any) -> Any:
    if not isinstance(like, jax.ShapeDtypeStruct):
        return np.full_like(like, number)[()] if np.isscalar(like) else np.full_like(like, number)
    shard = np.full(like.sharding.shard_shape(like.shape), number, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: shard.copy())
