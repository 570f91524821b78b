"""Runs a `Setting` on ampgrad, and reads the results in the model's layout."""

import functools
import math
import tempfile

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import ampgrad
from tests.properties import cases
from tests.properties.cases import AXES, B1, B2, CLIP, DECAY, EPS, MOMENTUM
from tests.support import make_mesh, make_step

CLIPS = {
    None: optax.identity,
    "values": lambda: optax.clip(CLIP),
    "optax_norm": lambda: optax.clip_by_global_norm(CLIP),
    "ampgrad_norm": lambda: ampgrad.clip_by_global_norm(CLIP),
}
OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=MOMENTUM),
    "adam": functools.partial(optax.adam, b1=B1, b2=B2, eps=EPS),
    "adamw": functools.partial(optax.adamw, b1=B1, b2=B2, eps=EPS, weight_decay=DECAY),
}


def recorder():
    def update(updates, state, params=None, value=0.0, weight=1.0, **_):
        return updates, {"value": jnp.float32(value), "weight": jnp.float32(weight)}

    zeros = {"value": jnp.float32(0), "weight": jnp.float32(0)}
    return optax.GradientTransformationExtraArgs(lambda _: zeros, update)


def build(setting, wrappers):
    inner = setting.inner
    first = recorder() if inner.records else optax.identity()
    tx = optax.chain(first, CLIPS[inner.clip](), OPTIMIZERS[inner.kind](inner.rate))
    mask = jax.tree.map(lambda leaf: leaf.shared, setting.tree)
    # The codecs lose nothing, so the model needs none, and the whole exchange still runs.
    stand_ins = {
        "tree": mask,
        "function": lambda _: mask,
        "lossless": ampgrad.Codec(jnp.negative, jnp.negative, 4),
        "lossless with feedback": ampgrad.Codec(jnp.negative, jnp.negative, 4, True),
    }
    for name, given in wrappers:
        made = {key: stand_ins[given[key]] for key in given.keys() & {"mask", "codec"}}
        tx = getattr(ampgrad, name)(tx, **given | made)
    return tx


def launch(setting, fn):
    """Maps `fn` over one leading axis of replicas. Its last argument is shared."""
    grid = setting.grid if setting.grid[1] > 1 else setting.grid[:1]
    names = AXES[: len(grid)]
    if setting.launcher == "per_replica":
        return jax.jit(ampgrad.per_replica(fn, make_mesh(grid, names), names, in_axes=(0, None)))
    grid = () if setting.launcher == "jit" else grid
    for name in reversed(names[: len(grid)]):
        fn = jax.vmap(fn, in_axes=(0, None), axis_name=name)

    def on_grid(own, shared):
        found = fn(jax.tree.map(lambda x: x.reshape(grid + x.shape[1:]), own), shared)
        return jax.tree.map(lambda x: x.reshape(math.prod(grid), *x.shape[len(grid) :]), found)

    return jax.jit(on_grid)


def sync_settings(setting):
    """Those of the outermost sync, or none."""
    found = [given for name, given in setting.programs[0].wrappers if name in cases.SYNCS]
    return found[-1] if found else {}


class Library:
    def __init__(self, setting):
        self.setting, self.replicas = setting, math.prod(setting.grid)
        self.txs = [build(setting, program.wrappers) for program in setting.programs]
        self.steps = [
            launch(setting, functools.partial(self._step, tx, program))
            for tx, program in zip(self.txs, setting.programs, strict=True)
        ]
        self._init = jax.jit(jax.vmap(self.txs[0].init))

    def _step(self, tx, program, own, flags):
        def gradient(leaf, grad):
            if leaf.dtype == "int32":
                return np.zeros(leaf.shape, jax.dtypes.float0)
            if program.freezes and leaf.freezes:
                return None
            grad = grad.astype(leaf.dtype) if program.narrow_grads else grad
            return grad.astype(np.float32) if grad.dtype == np.float16 else grad  # As `unscale`.

        params, state, grads, extras = own
        grads = jax.tree.map(gradient, self.setting.tree, grads)
        extras = extras | flags | {program.flag: True}
        extras = {key: x for key, x in extras.items() if key in self.setting.extras}
        if not program.has_batch:
            grads, extras = None, {key: extras[key] for key in extras.keys() & flags.keys()}
        if program.entry == "update":
            params, state = make_step(tx)(params, state, grads, **extras)
        else:
            params, state = ampgrad.apply_gradients(tx, grads, state, params, **extras)
        found = {"metrics": ampgrad.metrics(state), "inner": ampgrad.inner_state(state)}
        if cases.keeps_anchor(sync_settings(self.setting)):
            found["anchor"] = ampgrad.anchor_params(state, params)
        if "average_params" in dict(program.wrappers):
            found["average"] = ampgrad.averaged_params(state, params)
        return params, state, found

    def unflatten(self, flat, dtype=None):
        """Integer leaves hold sevens."""
        rest = flat.reshape(self.replicas, -1)

        def take(leaf):
            nonlocal rest
            if leaf.dtype == "int32":
                return np.full((self.replicas, *leaf.shape), 7, np.int32)
            taken, rest = np.split(rest, [math.prod(leaf.shape)], axis=1)
            return taken.reshape(self.replicas, *leaf.shape).astype(dtype or leaf.dtype)

        return jax.tree.map(take, self.setting.tree)

    def flatten(self, tree):
        leaves, structure = jax.tree.flatten(self.setting.tree)
        found = [
            np.reshape(x, (*self.setting.grid, math.prod(leaf.shape))).astype(np.float32)
            for leaf, x in zip(leaves, structure.flatten_up_to(tree), strict=True)
            if leaf.dtype != "int32"
        ]
        return np.concatenate(found, axis=-1)

    def start(self, flat):
        self.params = self.unflatten(flat)
        self.state = jax.device_get(self._init(self.params))
        self.fresh = self.params, self.state

    def masters(self):
        return self.flatten(jax.jit(ampgrad.master_params)(self.state, self.params))

    def resume(self, through):
        saved = {"params": self.params, "opt_state": self.state}
        target = dict(zip(saved, self.fresh, strict=True))
        if through == "flax":
            restored = flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))
        else:
            with tempfile.TemporaryDirectory() as folder:
                with ocp.StandardCheckpointer() as checkpointer:
                    checkpointer.save(f"{folder}/saved", saved)
                restored = jax.device_get(ampgrad.restore(f"{folder}/saved", target))
        self.params, self.state = restored["params"], restored["opt_state"]

    def call(self, program, grads, weight, value, flush, sync):
        extras = {"weight": weight.ravel(), "value": value.ravel()}
        own = self.params, self.state, self.unflatten(grads, np.float32), extras
        step = self.steps[program](own, {"flush": flush, "sync": sync})
        self.params, self.state, found = jax.device_get(step)

        def layout(tree):
            return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

        assert layout((self.params, self.state)) == layout(self.fresh)
        assert all((x == 7).all() for x in jax.tree.leaves(self.params) if x.dtype == np.int32)
        recorded, _, links = found.pop("inner")
        metrics = found.pop("metrics")
        scalars = {"tracked_" * (name in cases.TRACKED) + name: x for name, x in metrics.items()}
        scalars |= dict(recorded or {})
        for link in links:
            for name, x in link._asdict().items():
                (scalars if name == "count" else found)[name] = x
        found = {name: self.flatten(x) for name, x in (found | {"params": self.params}).items()}
        return found | {name: x.reshape(*self.setting.grid, 1) for name, x in scalars.items()}


def find_fragments(setting):
    """The fragment of each value. The manual leaves the cuts open, so a plain period shows them."""
    given, size = sync_settings(setting), len(cases.per_value(setting.tree, id))
    count, found = given.get("fragments", 1), np.zeros(size, int)
    if count == 1:
        return found
    plain = {"axis_name": AXES[0], "period": count, "fragments": count}
    plain |= {"mask": given["mask"]} if "mask" in given else {}
    programs = [cases.Program("apply_gradients", [("local_sgd", plain)])]
    probe = Library(cases.Setting(setting.tree, cases.Inner("sgd"), programs, (2, 1), "vmap", []))
    probe.start(np.repeat([0, 1], size))
    for _ in range(count - 1):
        params = probe.call(0, np.zeros((2, size)), np.ones(2), np.ones(2), False, False)["params"]
        found += params[0, 0] == 0  # Not yet averaged.
    return found
