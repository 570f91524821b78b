"""The manual builds, its examples run, and the output and errors that it quotes are real."""

import doctest
import functools
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jmp
import markdown
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.dynamic_scale import DynamicScale

import ampgrad
from ampgrad._state import slots
from ampgrad.demo.flags import parse_flags
from tests.support import (
    AXIS,
    NAN,
    SGD,
    assert_close,
    load_trace,
    make_mesh,
    replay_regression,
    run,
    run_replicas,
)

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def blocks(text):
    """The language and the content of each fenced block that starts at the margin."""
    return re.findall(r"^```(.*)\n((?s:.*?))^```$", text, re.MULTILINE)


def examples(page, language="python"):
    return [code for kind, code in blocks(page.read_text("utf-8")) if kind == language]


def rendered(text):
    return markdown.markdown(text, extensions=["tables", "pymdownx.superfences"])


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@mock.patch.dict(slots.KINDS)  # One example declares a guard.
@mock.patch.dict(slots.STORED_CLASSES)
def test_examples(page, capsys):
    """They run in order, as one program. Text right after one that prints is its output."""
    namespace, printed = {"__name__": "__main__"}, ""
    for number, (language, code) in enumerate(blocks(page.read_text("utf-8")), 1):
        if language == "python":
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
        elif language == "text" and printed:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(code, printed, flags), printed
        printed = capsys.readouterr().out


def escapes(text):
    """Whether `text` shows a block that may be Python, and that `test_examples` would not run."""
    found = blocks(text)
    python = r"^\s*(>>> |import \w|from \S+ import |def \w+\(|assert |[\w, ]+ = [\w.]+\(|[\w.]+\()"
    return rendered(text).count("<pre") != len(found) or any(
        language not in ("sh", "text", "toml") or re.search(python, code, re.MULTILINE)
        for language, code in found
        if language != "python"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes(page):
    text = page.read_text("utf-8")
    if page == README:
        text = text.replace("```diff\n", "```python\n", 1)  # It has a test of its own.
    assert not escapes(text), "Fence Python with ```python at the margin, the rest as sh or text."


@pytest.mark.parametrize(
    "text",
    [
        "```py\nx\n```",
        "```\nx\n```",
        '```python title="a"\nx\n```',
        "~~~python\nx\n~~~",
        "````python\nx\n````",
        "- Item\n\n    ```python\n    x\n    ```",
        "> ```python\n> x\n> ```",
        "Text\n\n    x",
        "```text\nx = f(1)\n```",
    ],
)
def test_an_escape_is_noticed(text):
    assert escapes(text)


@pytest.mark.parametrize("side", ["-", "+"])
def test_both_sides_of_the_readmes_diff_train(side):
    (diff,) = examples(README, "diff")
    names = {"ampgrad": ampgrad, "jax": jax, "optax": optax, "loss_fn": lambda p, x: p * x.mean()}
    exec("\n".join(line[2:] for line in diff.splitlines() if line[:1] in (side, " ")), names)
    params, _ = names["step"](0.0, names["tx"].init(0.0), jnp.ones(16))
    assert params == pytest.approx(-3e-4, rel=1e-3)


def test_the_demo_accepts_the_flags_in_shell_examples():
    shell = "".join(code for page in PAGES for code in examples(page, "sh"))
    commands = re.findall(r'make demo ARGS="(.*?)"', shell)
    assert commands
    for flags in commands:
        parse_flags(shlex.split(flags))


@pytest.mark.slow
def test_the_site_builds_in_strict_mode(tmp_path):
    """That checks every link and anchor. It builds a copy, because Zensical writes in place."""
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    for folder in "docs", "ampgrad":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    build = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert build.returncode == 0, re.sub(r"\x1b\[[\d;]*m", "", build.stdout + build.stderr)
    reference = (tmp_path / "build" / "site" / "api.html").read_text("utf-8")
    entries = re.findall(r"^::: (\S+)$", (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)
    assert set(entries) <= set(re.findall(r'id="(ampgrad.*?)"', reference))


def test_the_readme_and_the_navigation_list_every_page():
    pages = {page.name for page in PAGES[1:]}
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert set(jax.tree.leaves(navigation)) == pages
    links = [ROOT / link for link in re.findall(r"\]\((.*?)\)", README.read_text("utf-8"))]
    assert {link.name for link in links if link.parent == DOCS} == pages
    assert all(link.exists() for link in links)


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_lists_and_tables_render(page):
    """Unlike GitHub, Python-Markdown leaves them in the paragraph if no blank line precedes."""
    for paragraph in re.findall(r"<p>(.*?)</p>", rendered(page.read_text("utf-8")), re.DOTALL):
        assert not re.search(r"^\s*([-*|]|1\.) ", paragraph, re.MULTILINE), paragraph


# What migration.md says of Optax, Flax and jmp, against those libraries.

ADAM, START = optax.adam(0.1), np.zeros(3, np.float32)
CLEAN = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
SPOILED = np.where(np.arange(12)[:, None] == 2, np.float32(NAN), CLEAN)


def settings_from(source):
    text = (DOCS / "migration.md").read_text("utf-8")
    (settings,) = re.findall(rf"^\| .*{re.escape(source)}.* \| `(.*)` \|$", text, re.MULTILINE)
    return eval(f"dict({settings})")


def test_accumulate_replaces_multi_steps():
    def trained(tx):
        def step(state, grads):
            updates, state = tx.update(grads, state)
            return state, updates

        return jax.lax.scan(step, tx.init(START), CLEAN)[1]

    assert_close(trained(ampgrad.accumulate(ADAM, 3)), trained(optax.MultiSteps(ADAM, 3)), 0, 1e-6)


def test_the_settings_replace_apply_if_finite():
    tx = ampgrad.mixed_precision(ADAM, **settings_from("apply_if_finite"))
    theirs = run(optax.apply_if_finite(ADAM, 5), START, SPOILED)
    assert_close(run(tx, START, SPOILED).params, theirs.params, 0, 1e-6)


def flax_step(scale, grad):
    scale = scale.value_and_grad(lambda param: param * grad)(1.0)[0]
    return scale, scale.scale


def jmp_step(scale, grad):
    scale = scale.adjust(jmp.all_finite(grad))
    return scale, scale.loss_scale


@pytest.mark.parametrize(
    ("source", "step", "start"),
    [
        ("Flax", flax_step, DynamicScale),
        ("jmp", jmp_step, lambda: jmp.DynamicLossScale(jnp.float32(2**15))),
    ],
)
def test_the_settings_move_the_scale_alike(source, step, start):
    grads = np.float32([1] * 4100 + [NAN] * 20 + [1] * 2100)  # Up twice, down past 1, and up.
    ours = run(ampgrad.mixed_precision(SGD, **settings_from(source)), 0.0, grads)
    assert_close(ours.metrics["loss_scale"], jax.lax.scan(step, start(), grads)[1], 0, 0)


# The recipes of migration.md, against the recordings.


def recipe(name):
    names = {}
    exec("\n".join(examples(DOCS / "migration.md")), names)
    return names[name]


def recording(name, case_name):
    trace = load_trace(name)
    return trace, next(case for case in trace["cases"] if case["name"] == case_name)


def assert_replays(tx, trace, case):
    start, x, y = (np.float32(trace["inputs"][name]) for name in ("init_params", "x", "y"))
    expected = np.float32(case["expected"]["params"])

    def replay(x, y):
        return replay_regression(tx, start, x, y).params

    if expected.ndim == 3:  # Steps, workers, params.
        replay = jax.vmap(replay, 1, 1, axis_name=AXIS)
        x, y = (array[: len(expected), : expected.shape[1]] for array in (x, y))
    assert_close(jax.jit(replay)(x, y), expected, trace["rtol"], trace["atol"])


def test_the_paddle_recipe_moves_the_scale_as_recorded():
    trace, case = recording("loss_scale_paddle", "amp_pass_defaults")
    result = run(recipe("amp")(SGD), 0.0, np.where(case["inputs"]["found_inf"], NAN, 1.0))
    assert_close(result.metrics["loss_scale"], case["expected"]["scale"], trace["rtol"], 0)


# Paddle's default of 1 step hides the other defaults, so each switch also runs with more.
@pytest.mark.parametrize(
    ("case_name", "settings"), [("sgd_k1_avg", {}), ("sgd_k3_avg", {"every": 3})]
)
def test_the_paddle_recipe_merges_gradients_as_recorded(case_name, settings):
    trace, case = recording("gradient_merge_paddle", case_name)
    inner = recipe("amp")(optax.sgd(case["config"]["lr"]))
    assert_replays(recipe("gradient_merge")(inner, **settings), trace, case)


@pytest.mark.parametrize(
    ("switch", "trace_name", "case_name", "settings"),
    [
        ("localsgd", "local_sgd_paddle", "k1_begin1", {}),
        ("localsgd", "local_sgd_paddle", "k4_begin1", {"period": 4}),
        ("adaptive_localsgd", "adaptive_local_sgd_paddle", "k1_begin1", {}),
        ("adaptive_localsgd", "adaptive_local_sgd_paddle", "k9_begin1", {"initial_period": 9}),
    ],
)
def test_the_paddle_recipe_syncs_as_recorded(switch, trace_name, case_name, settings):
    trace, case = recording(trace_name, case_name)
    (rate,) = set(case["inputs"]["lr"])
    assert_replays(recipe(switch)(optax.sgd(rate), AXIS, **settings), trace, case)


@pytest.mark.parametrize("case_name", ["periodic_n2_p3_warmup0", "periodic_n2_p3_warmup2"])
def test_the_pytorch_recipe_syncs_as_recorded(case_name):
    trace, case = recording("local_sgd_torch", case_name)
    config = case["config"]
    inner = optax.sgd(config["lr"], config["momentum"])
    tx = recipe("periodic_averager")(inner, AXIS, config["period"], config["warmup_steps"])
    assert_replays(tx, trace, case)


# Common mistakes, by the text of their errors, some of which troubleshooting.md quotes.

ONE, HALF = np.float32(1), np.float16(1)
SCALED, MASTERED = ampgrad.static_loss_scale(SGD, 1), ampgrad.master_weights(SGD)
LOCAL = ampgrad.local_sgd(SGD, AXIS, 1)


def update(tx, initial=ONE, params=ONE):
    return jax.eval_shape(tx.update, ONE, tx.init(initial), params)


def check_replicas(tx, params):
    result = run_replicas(tx, np.float32(params), np.zeros((2, 1), np.float32), launcher="vmap")
    ampgrad.check_health(result.state)


def summed_by_shard_map():
    tx = ampgrad.accumulate(SGD, 1, axis_name=AXIS)

    @jax.shard_map(mesh=make_mesh(), in_specs=(jax.P(), jax.P(AXIS)), out_specs=jax.P())
    def step(param, rows):
        return tx.update(jax.grad(lambda p: (p * rows).sum())(param), tx.init(param))[0]

    jax.eval_shape(step, ONE, np.ones(4))


def replicated(replicas):
    return ampgrad.replicate({"w": ONE, "state": LOCAL.init(ONE)}, make_mesh((replicas,)), AXIS)


def restore_into(target):
    folder = Path("saved").absolute()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, replicated(4))
    ampgrad.restore(folder, target)


def change_storage():
    ampgrad.master_weights(SGD, storage="kahan").update(ONE, MASTERED.init(HALF), HALF)


def call_back():
    calling = optax.GradientTransformationExtraArgs(SGD.init, lambda *_, grad_fn: grad_fn())
    tx = ampgrad.accumulate(calling, 2)
    tx.update(ONE, tx.init(ONE), flush=True, grad_fn=tuple)


def reduce_every_call():
    tx = ampgrad.accumulate(SGD, 2)
    with jax.set_mesh(make_mesh(axis_type=jax.sharding.AxisType.Explicit)):
        grads = functools.partial(jnp.zeros, (), out_sharding=jax.P(unreduced={AXIS}))
        jax.eval_shape(lambda: tx.update(grads(), tx.init(ONE)))


MISTAKES = {
    "The optimizer calls … knows one call's batch": call_back,
    "are reduced on every call": reduce_every_call,
    "has no place for": lambda: ampgrad.adopt(SCALED.init(HALF), MASTERED.init(HALF)),
    "steps were skipped, and the loss scale is at its minimum": lambda: ampgrad.check_health(
        run(SCALED, 0.0, [NAN] * 5).state
    ),
    "The loss scale is at its maximum": lambda: ampgrad.check_health(
        ampgrad.dynamic_loss_scale(SGD, initial_scale=2**32).init(ONE)
    ),
    "opt_state holds no loss scale": lambda: ampgrad.value_and_grad(jnp.sin, SGD.init(ONE)),
    "needs the params": lambda: update(MASTERED, params=None),
    "adaptive_local_sgd needs the loss": lambda: run_replicas(
        ampgrad.adaptive_local_sgd(SGD, AXIS, 2), [1.0], np.ones((1, 1)), launcher="vmap"
    ),
    "has a master but is now float32": lambda: update(MASTERED, initial=HALF),
    "has no master, because it was wider at init()": lambda: update(MASTERED, params=HALF),
    "is hidden inside … by another transformation": lambda: ampgrad.static_loss_scale(
        optax.chain(LOCAL), 1
    ).init(ONE),
    "already contains …, and only one may apply": lambda: ampgrad.mixed_precision(SCALED),
    "check_health runs on the host": lambda: jax.jit(ampgrad.check_health)(SCALED.init(ONE)),
    "but no operation ran in such a scope": lambda: ampgrad.autocast(jnp.sin, fp32_scopes="a")(ONE),
    "Unbound axis name: the optimizer communicates over": lambda: update(LOCAL),
    "but needs a leading axis of … replicas": lambda: ampgrad.per_replica(
        jnp.sin, make_mesh(), AXIS
    )(np.ones(32)),
    "which cannot be split over … replicas": lambda: ampgrad.split_batch(
        np.ones(5), make_mesh(), AXIS
    ),
    "still has a replica axis": lambda: LOCAL.update(ONE, replicated(4)["state"], ONE),
    "does not vary over axis": summed_by_shard_map,
    "replicas had non-finite params at the last sync": lambda: check_replicas(LOCAL, [1, NAN]),
    "The replicas started from different params": lambda: check_replicas(
        ampgrad.local_sgd(SGD, AXIS, 1, codec="bf16"), [1, 2]
    ),
    "is a dict, not the … that init() returned": lambda: SCALED.update(
        ONE, SCALED.init(ONE)._asdict()
    ),
    "does not fit the target": lambda: restore_into({"w": ONE}),
    "has … replicas, and the target has": lambda: restore_into(replicated(2)),
    "This state was made": change_storage,
}


def test_every_quoted_error_is_provoked():
    text = (DOCS / "troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r'"(.*?)"', re.sub(r"`.*?`", "", text))
    assert quoted
    assert set(quoted) <= set(MISTAKES)


@pytest.mark.parametrize("quoted", MISTAKES)
def test_the_library_raises_the_quoted_error(quoted, tmp_path, monkeypatch):
    """Warnings are errors in the tests."""
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match=".+".join(map(re.escape, quoted.split("…")))):
        MISTAKES[quoted]()
