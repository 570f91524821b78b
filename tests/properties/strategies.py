"""Random settings and runs. The first of each set of choices is the simplest, to shrink towards.

Hypothesis mixes in the numbers from 100 up that it finds in whatever source is imported. A seed
gives the same tests every time only while no integer is drawn from a range that holds one.
"""

import math

import jax
from hypothesis import strategies as st

from tests.properties.cases import (
    AXES,
    RATE,
    SYNCS,
    TRACKED,
    Call,
    Cycle,
    Inner,
    Leaf,
    Program,
    Setting,
    trained,
)
from tests.support import INF, NAN

# Fields of Optax's and ampgrad's states, and names that look like FP8 statistics or like paths.
NAMES = ["w", "0", "mu", "nu", "trace", "count", "value", "scale", "masters", "inner_state"]
NAMES += ["options", "anchor", "Fp8Block_0", "layer_scale", "Fp8Block_0/layer_scale", "mu/w"]
SHAPES = [(3,), (), (2, 2), (5, 1), (0,), (1, 6)]
NO_WEIGHT = {"weight": 0.0}
FAULTS = [{"grads": x} for x in (NAN, INF, -INF, 1e21, 1e21)] + [{"value": NAN}, {"value": -9.0}]
FAULTS += [NO_WEIGHT] * 3 + [NO_WEIGHT | {"grads": NAN, "value": NAN}]


def one_of(*choices):
    return st.sampled_from(choices)


def one_in(count):
    return one_of(*[False] * (count - 1), True)


def trees(dtypes):
    shared = one_of(True, True, False)
    leaves = st.builds(Leaf, one_of(*SHAPES), one_of(*dtypes * 2, "int32"), shared, one_in(3))

    def named(children):
        children = st.one_of(children, leaves, st.tuples(children, st.none()))
        return st.dictionaries(one_of(*NAMES), children, min_size=1, max_size=2)

    subtrees = leaves | named(leaves)
    fp8_alike = st.fixed_dictionaries(
        {"Fp8Block_0": st.fixed_dictionaries({"layer_scale": leaves})}
    )
    pairs = st.tuples(subtrees, subtrees | fp8_alike)
    return st.one_of(leaves, pairs, named(subtrees)).filter(
        lambda tree: any(math.prod(leaf.shape) for leaf in trained(tree))
    )


@st.composite
def loss_scales(draw):
    given = {"check": draw(one_of("gradient", "gradient", "result"))}
    given["track_overflows"] = draw(one_in(3))
    if draw(one_in(4)):
        return "static_loss_scale", given | {"scale": 4.0}
    bounds = (8.0, 2.0, 20.0), (1.0, 1.0, 1.0), (2.0**126, None, None), (2.0**-125, None, 1.0)
    given["initial_scale"], given["min_scale"], given["max_scale"] = draw(one_of(*bounds))
    given |= {"growth_interval": draw(one_of(1, 2, 3)), "backoff_after": draw(one_of(1, 2, 3))}
    given |= {"growth_factor": draw(one_of(2.0, 4.0)), "backoff_factor": draw(one_of(0.5, 0.25))}
    given["hysteresis"] = draw(one_of(None, 2, 3)) if given["backoff_after"] == 1 else None
    return "dynamic_loss_scale", given


def codecs():
    return one_of({}, {}, {}, {"codec": "lossless"}, {"codec": "lossless with feedback"})


@st.composite
def syncs(draw, tree, inner, axis_name):
    name = draw(one_of(*SYNCS, "diloco"))
    given = {"axis_name": axis_name, "warmup_steps": draw(one_of(0, 0, 1, 3))} | draw(codecs())
    period = draw(one_of(2, 1, 3, 4, 5))
    if name == "adaptive_local_sgd":
        given |= {"initial_period": period, "rule": draw(one_of("paddle", "adacomm"))}
        given |= {"min_period": draw(one_of(1, 2)), "max_period": draw(one_of(4, 6))}
    else:
        given["period"] = draw(one_of(period, period, Cycle((4, 4, 2.5, 4, 1, 2, 0, 5, 5))))
    if name in ("adaptive_local_sgd", "slowmo"):
        given["learning_rate"] = inner.rate
    if name in ("diloco", "slowmo"):
        rates = [0.75, Cycle((0.5, 1.0, 0.25))] if name == "diloco" else [0.75]
        given |= {"outer_learning_rate": draw(one_of(*rates)), "outer_momentum": 0.25}
    given |= draw(one_of({}, {}, {"mask": "tree"}, {"mask": "function"}))
    shared = sum(math.prod(x.shape) for x in trained(tree) if x.shared or "mask" not in given)
    given["fragments"] = max(1, min(draw(one_of(1, 1, 2, 3)), period, shared))
    given["delay"] = min(draw(one_of(0, 0, 1, 2)), period - 1)
    given["mix"] = draw(one_of(0.0, 0.0, 0.25))
    fields = {"sgd": [], "momentum": ["trace"]}.get(inner.kind, ["mu", "nu"])
    if fields and draw(st.booleans()):
        given["sync_state"] = {field: draw(one_of(1, 2, 3)) for field in fields}
    return name, given


@st.composite
def local_wrappers(draw, storage, data_axis, may_be_empty):
    """Any subset of a window, masters and a loss scale, in any of their spellings."""
    window = scale = None
    if data_axis or not draw(one_in(3)):
        window = {"every": draw(one_of(2, 1, 3, Cycle((2, 0, 2.5, 1)))), "axis_name": data_axis}
        window["average"] = not draw(one_in(3))
        window["track"] = draw(one_of((), TRACKED, TRACKED[1:]))
    if not (draw(one_in(4)) and (window or storage or may_be_empty)):
        scale = draw(loss_scales())
    if data_axis and scale:  # Without a scale, it is open how far a codec spreads an overflow.
        window |= draw(codecs())

    if window and storage and scale and draw(st.booleans()):
        given = window | {"storage": storage} | scale[1]
        given["loss_scale"] = given.pop("scale", "dynamic")
        return [("mixed_precision", given)]
    wrappers = [scale] if scale else []
    wrappers += [("master_weights", {"storage": storage})] if storage else []
    if window and draw(one_in(4)):
        wrappers += [("accumulate", {"every": window["every"]})]
        window["every"] = 1
    return wrappers + ([("accumulate", window)] if window else [])


@st.composite
def with_guards(draw, wrappers):
    """No sample of up to six numbers has one exactly 1.3 deviations above its mean by symmetry."""
    guards = [
        ("skip_spikes", {"sigmas": 1.3, "window": draw(one_of(4, 6))}),
        ("average_params", {"decay": draw(one_of(0.75, Cycle((0.5, 1.0, 0.0))))}),
    ]
    for guard in guards:
        if draw(one_in(3)):
            wrappers.insert(draw(st.integers(0, len(wrappers))), guard)
    return wrappers


@st.composite
def stacks(draw, tree, inner, storage, grid):
    """The wrappers in any order. Each axis of the grid is given to a window or to a sync."""
    everyone = AXES if grid[1] > 1 else AXES[0]
    if grid[0] == 1 or draw(one_in(4)):
        wrappers = draw(local_wrappers(storage, everyone if grid[0] > 1 else None, False))
        return list(draw(st.permutations(wrappers)))
    data_axis = draw(one_of(None, AXES[1])) if grid[1] > 1 else None
    sync = draw(syncs(tree, inner, draw(one_of(everyone, AXES[0])) if data_axis else everyone))
    wrappers = list(draw(st.permutations([*draw(local_wrappers(storage, data_axis, True)), sync])))
    if grid[1] > 1 and not data_axis:
        nested = "local_sgd", {"axis_name": AXES[1], "period": draw(one_of(1, 2))}
        wrappers.insert(draw(st.integers(0, wrappers.index(sync))), nested)
    return wrappers


def resumed(wrappers):
    """Changes what the manual lets a resumed run change."""
    changes = {"every": 4, "period": 3, "mix": 0.5, "growth_interval": 2, "max_scale": 2.0**126}
    return [
        (name, given | {key: changes[key] for key in changes if given.get(key, 1) != 1})
        for name, given in wrappers
    ]


@st.composite
def settings(draw):
    storage = draw(one_of("float32", None, "remainder", "kahan", "stochastic", "float32", None))
    tree = draw(trees(["float32", "bfloat16"] + ["float16"] * (storage != "remainder")))
    inner = Inner(
        kind=draw(one_of("sgd", "momentum", "adam", "adamw")),
        rate=draw(one_of(RATE, Cycle((RATE, 0.3, 0.07)))),
        clip=draw(one_of(None, None, "values", "optax_norm", "ampgrad_norm")),
    )
    grid = draw(one_of((2, 1), (1, 1), (3, 1), (2, 2)))
    launcher = "jit" if grid == (1, 1) else draw(one_of("vmap", "per_replica"))
    wrappers = draw(with_guards(draw(stacks(tree, inner, storage, grid))))
    if any("codec" in given and given["axis_name"] == AXES for _, given in wrappers):
        launcher = "per_replica"  # JAX's all-to-all fails over two axes of `vmap`.

    entries = draw(st.permutations(["apply_gradients", "update"]))
    may_freeze = not isinstance(tree, Leaf)  # A bare `None` means no gradients at all.
    programs = [Program(entries[0], wrappers, may_freeze and draw(one_in(3)), draw(one_in(3)))]
    if draw(one_in(3)):
        later = resumed(wrappers) if draw(st.booleans()) else wrappers
        flag = draw(one_of(None, None, "flush", "sync"))
        programs += [Program(entries[1], later, may_freeze and draw(st.booleans()), flag=flag)]

    extras = [name for name in ("weight", "flush", "sync") if not draw(one_in(4))]
    tracks_value = any("value" in given.get("track", ()) for _, given in wrappers)
    if tracks_value or "adaptive_local_sgd" in dict(wrappers) or not draw(one_in(4)):
        extras += ["value"]
    has_window = any("every" in given for _, given in wrappers)
    if has_window and programs[-1].flag in extras and draw(st.booleans()):
        programs[-1] = programs[-1]._replace(has_batch=False)
    records = {"weight", "value"} <= set(extras) and draw(st.booleans())
    return Setting(tree, inner._replace(records=records), programs, grid, launcher, extras)


@st.composite
def runs(draw, setting):
    faults = [{}] * draw(one_of(30, 8, 80)) + draw(one_of(FAULTS, FAULTS, [NO_WEIGHT] * 9))
    calls = st.builds(
        Call,
        seed=st.integers(7_000_001, 7_000_999),
        fault=one_of(*faults),
        struck=one_of(None, 0, 1, 2, 3),
        flag=one_of(*[None] * 14, "flush", "sync"),
        before=one_of(*[None] * 17, "flax", "flax", "edit"),
        program=one_of(0, 1),
    )
    run = draw(st.lists(calls, min_size=30, max_size=40))

    def change(index, **fields):
        run[index] = run[index]._replace(**fields)

    anywhere = st.integers(0, 29)
    change(draw(anywhere), fault=NO_WEIGHT, struck=None, flag="sync")  # As at the end of training.
    # With a codec only changes travel, so replicas must start alike.
    if not any("codec" in given for _, given in setting.programs[0].wrappers):
        change(draw(one_of(29, 0, 9)), before="scatter")
    # Orbax is slow, and refuses empty arrays.
    if all(0 not in leaf.shape for leaf in jax.tree.leaves(setting.tree)) and draw(one_in(8)):
        change(draw(anywhere), before="orbax")
    # A gradient in the closing call thaws its leaf for the window, even if it has no weight.
    freezing = [index for index, program in enumerate(setting.programs) if program.freezes]
    for index, call in enumerate(run):
        if freezing and "weight" in call.fault:
            change(index, program=freezing[0])
    return run
