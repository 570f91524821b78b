"""The Python examples of each page run in order, as one program."""

import re
from pathlib import Path

import jax
import optax
import pytest

import ampgrad

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(page):
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize(("side", "calls"), [("-", 1), ("+", 8)])
def test_both_sides_of_the_readmes_diff_train(side, calls):
    diff = re.search(r"```diff\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1]
    names = {"ampgrad": ampgrad, "jax": jax, "optax": optax, "loss_fn": lambda p, x: p * x}
    exec("\n".join(line[2:] for line in diff.splitlines() if line[:1] in (side, " ")), names)
    params, opt_state = 0.0, names["tx"].init(0.0)
    for _ in range(calls):
        params, opt_state = names["step"](params, opt_state, 1.0)
    assert params == pytest.approx(-3e-4, rel=1e-3)
