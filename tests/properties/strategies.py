"""Random settings and runs. The first of each set of choices is the simplest, to shrink towards."""

import math

import jax
from hypothesis import strategies as st

from tests.properties.cases import AXES, RATE, Call, Cycle, Inner, Leaf, Program, Setting, trained
from tests.support import INF, NAN

NEW_RULES = False

# Fields of Optax's and ampgrad's states, and names that look like FP8 statistics or like paths.
NAMES = ["w", "b", "0", "mu", "nu", "trace", "count", "value", "scale", "masters", "inner_state"]
NAMES += ["options", "anchor", "layer_scale", "mu/w"]
NAMES += ["Fp8Block_0", "Fp8Block_0/layer_scale"] if NEW_RULES else []
if not NEW_RULES:
    NAMES = [n for n in NAMES if n not in ("mu", "nu", "trace")]
SHAPES = [(3,), (), (2, 2), (5, 1), (0,), (1, 6)]
FAULTS = [{"grads": x} for x in (NAN, INF, -INF, 1e21, 1e21) if NEW_RULES or x != 1e21] + [
    {"value": NAN},
    {"value": -9.0},
]
FAULTS += [{"weight": 0.0}] * 3 + [{"weight": 0.0, "grads": NAN, "value": NAN}]


def one_of(*choices):
    # Hypothesis mixes in the numbers from 100 up that it finds in whatever source is imported. The
    # same seed gives the same tests only while no integer is drawn from a range that holds one.
    return st.sampled_from(choices)


def trees(dtypes):
    leaves = st.builds(
        Leaf,
        one_of(*SHAPES),
        one_of(*dtypes, *dtypes, "int32"),
        one_of(True, True, False),
        one_of(False, False, True),
    )

    def nested(children):
        children = st.one_of(children, leaves, st.tuples(children, st.none()))
        return st.dictionaries(one_of(*NAMES), children, min_size=1, max_size=2)

    subtrees = leaves | nested(leaves)
    return st.one_of(leaves, st.tuples(subtrees, subtrees), nested(subtrees)).filter(
        lambda tree: any(math.prod(leaf.shape) for leaf in trained(tree))
    )


@st.composite
def loss_scales(draw):
    checks = {"check": draw(one_of("gradient", "gradient", "result"))} if NEW_RULES else {}
    if draw(one_of(False, False, False, True)):
        return "static_loss_scale", checks | {"scale": 4.0}
    bounds = (8.0, 2.0, 20.0), (1.0, 1.0, 1.0), (2.0**126, None, None), (2.0**-125, None, 1.0)
    given = dict(
        zip(("initial_scale", "min_scale", "max_scale"), draw(one_of(*bounds)), strict=True)
    )
    given |= {"growth_interval": draw(one_of(1, 2, 3)), "backoff_after": draw(one_of(1, 2, 3))}
    given |= {"growth_factor": draw(one_of(2.0, 4.0)), "backoff_factor": draw(one_of(0.5, 0.25))}
    return "dynamic_loss_scale", checks | given | {"track_overflows": draw(st.booleans())}


def codecs():
    return one_of({}, {}, {}, {"codec": "lossless"}, {"codec": "lossless with feedback"})


@st.composite
def syncs(draw, tree, inner, axis_name):
    name = draw(one_of("local_sgd", "diloco", "adaptive_local_sgd", "slowmo", "diloco"))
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
def stacks(draw, tree, inner, storage, grid):
    """Any subset of the wrappers, in any order."""
    everyone = AXES if grid[1] > 1 else AXES[0]
    has_sync = grid[0] > 1 and draw(one_of(True, True, True, False))
    data_axis = None if grid[0] == 1 else everyone
    if has_sync:
        data_axis = draw(one_of(None, AXES[1])) if grid[1] > 1 else None
    window = scale = None
    if data_axis or draw(one_of(True, True, False)):
        window = {"every": draw(one_of(2, 1, 3, Cycle((2, 0, 2.5, 1)))), "axis_name": data_axis}
        window["average"] = draw(one_of(True, True, False))
    if draw(one_of(True, True, True, False)) or not (window or storage or has_sync):
        scale = draw(loss_scales())
    if data_axis and scale:  # Without a scale, it is open how far a codec spreads an overflow.
        window |= draw(codecs())

    if window and storage and scale and (NEW_RULES or window["average"]) and draw(st.booleans()):
        given = window | {"storage": storage} | scale[1]
        given["loss_scale"] = given.pop("scale", "dynamic")
        if not NEW_RULES:
            del given["average"]
        wrappers = [("mixed_precision", given)]
    else:
        wrappers = [scale] if scale else []
        wrappers += [("master_weights", {"storage": storage})] if storage else []
        if window and draw(one_of(False, False, False, True)):
            wrappers += [("accumulate", {"every": window["every"]})]
            window["every"] = 1
        wrappers += [("accumulate", window)] if window else []
    if has_sync:
        wrappers += [
            draw(syncs(tree, inner, draw(one_of(everyone, AXES[0])) if data_axis else everyone))
        ]
    wrappers = list(draw(st.permutations(wrappers)))
    if has_sync and grid[1] > 1 and not data_axis:
        outer = next(i for i, (_, given) in enumerate(wrappers) if "warmup_steps" in given)
        nested = "local_sgd", {"axis_name": AXES[1], "period": draw(one_of(1, 2))}
        wrappers.insert(draw(one_of(*range(outer + 1))), nested)
    return wrappers


def resumed(wrappers):
    """Changes what the manual lets a resumed run change."""
    changes = {"every": 4, "period": 3, "mix": 0.5, "growth_interval": 2}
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
        clip=draw(one_of(None, None, "values", "optax_norm", *["ampgrad_norm"] * NEW_RULES)),
    )
    grid = draw(one_of((2, 1), (1, 1), (3, 1), (2, 2)))
    launcher = "jit" if grid == (1, 1) else draw(one_of("vmap", "per_replica"))
    wrappers = draw(stacks(tree, inner, storage, grid))
    if any("codec" in given and given["axis_name"] == AXES for _, given in wrappers):
        launcher = "per_replica"  # JAX's all-to-all fails over two axes of `vmap`.

    entries = draw(st.permutations(["apply_gradients", "update"]))
    narrow_grads = draw(one_of(False, False, True))
    programs = [
        Program(entries[0], wrappers, NEW_RULES and draw(one_of(False, False, True)), narrow_grads)
    ]
    if draw(one_of(False, False, True)):
        later = resumed(wrappers) if draw(st.booleans()) else wrappers
        programs += [
            Program(
                entries[1],
                later,
                NEW_RULES and draw(st.booleans()),
                flag=draw(one_of(None, None, "flush", "sync")),
            )
        ]

    extras = [
        x for x in ("weight", "flush", "sync", "value") if draw(one_of(True, True, True, False))
    ]
    if "value" not in extras and any(name == "adaptive_local_sgd" for name, _ in wrappers):
        extras += ["value"]
    if not NEW_RULES and any(name in ("diloco", "slowmo") for name, _ in wrappers):
        extras = [x for x in extras if x != "sync"]
    inner = inner._replace(records={"weight", "value"} <= set(extras) and draw(st.booleans()))
    return Setting(tree, inner, programs, grid, launcher, extras)


@st.composite
def runs(draw, setting):
    """One run, with its own share of faults."""
    faults = [{}] * draw(one_of(30, 8, 80)) + draw(one_of(FAULTS, FAULTS, [{"weight": 0.0}] * 9))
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
    # With a codec only changes travel, so replicas must start alike.
    if not any("codec" in given for _, given in setting.programs[0].wrappers):
        index = draw(one_of(29, 0, 9))
        run[index] = run[index]._replace(before="scatter")
    # Orbax is slow, and refuses empty arrays.
    if all(0 not in x.shape for x in jax.tree.leaves(setting.tree)) and draw(
        one_of(*[False] * 7, True)
    ):
        index = draw(one_of(*range(30)))
        run[index] = run[index]._replace(before="orbax")
    return run
