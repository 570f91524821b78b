import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import ampgrad
from tests.support import INF, NAN, normal

FORMATS = {
    "fp16": jnp.float16,
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
WIDE = normal(0, 20_000) * np.float32(2.0 ** np.linspace(-145, 100, 20_000))
GRADS = {
    "w": jnp.array([0, 2**-30, 1.5, -1.5, 3, 1000, NAN, INF]),
    "index": jnp.arange(2),
    "none": None,
}


@pytest.mark.parametrize("scale", [1, 2**26])
def test_the_counts_are_those_of_a_real_cast(scale):
    edges = np.float32([65519, 65520, 2**-25, 463, 464, 465, 2**-10, 61439, 61440, 2**-17]) / scale
    values = np.concatenate([WIDE, edges, np.float32([3.4e38 / scale])])
    leaf = ampgrad.range_report([values], scale).leaves["0"]
    for name, dtype in FORMATS.items():
        with np.errstate(all="ignore"):
            cast = (values * np.float32(scale)).astype(dtype).astype(np.float32)
        assert leaf.underflows[name] == ((cast == 0) & (values != 0)).sum()
        assert leaf.overflows[name] == (~np.isfinite(cast)).sum() > 0


@pytest.mark.parametrize("name", ["fp16", "e4m3", "e5m2"])
def test_the_suggested_scale_leaves_a_margin_of_two(name):
    scale = ampgrad.range_report(GRADS).suggested_scale(name)
    assert np.log2(scale) % 1 == 0
    assert 1 / 4 < 1000 * scale / float(jnp.finfo(FORMATS[name]).max) <= 1 / 2
    assert ampgrad.range_report(jnp.zeros(2), 8).suggested_scale(name) == 8


def test_it_prints_a_table():
    lines = str(ampgrad.range_report(GRADS, jnp.float32(128))).splitlines()
    row = " ".join(lines[2].split())
    assert row == "w 1e+03 12.5% 25.0% - / 12.5% - / - 12.5% / 12.5% 12.5% / 12.5%"
    assert lines[-1] == "Suggested scale: 2^5 for fp16, 2^-3 for e4m3, 2^4 for e5m2"


def test_it_plots_the_scaled_exponents():
    ax = ampgrad.range_report(GRADS, 4).plot(ax=Figure().subplots())
    assert {bar.get_x(): bar.get_height() for bar in ax.patches} == {
        -28: 12.5,
        2: 25,
        3: 12.5,
        11: 12.5,
    }
    assert [round(line.get_xdata()[0]) for line in ax.lines] == [-25, -14, 16]


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(ampgrad.range_report)(1.0)
    with pytest.raises(ValueError, match="no floating leaves"):
        ampgrad.range_report({})
    with pytest.raises(ValueError, match="format='fp8'"):
        ampgrad.range_report(1.0).suggested_scale("fp8")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="needs Matplotlib"):
        ampgrad.range_report(1.0).plot()
