"""The package works outside its checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def check(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_wheel(source):
    check(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"
    for command in ("init",), ("add", "."), (*identity, "commit", "-m", "Test"):
        check("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
@pytest.mark.exhaustive
def test_the_installed_demo_runs(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ampgrad", source / "ampgrad")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    check(*PIP, "install", *OFFLINE, "--target", site, package(source))
    assert (site / "ampgrad" / "py.typed").exists()
    assert list(site.glob("ampgrad-*/licenses/LICENSE"))

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in check(sys.executable, "-c", "import ampgrad; print(ampgrad)", **options)
    output = check(sys.executable, "-m", "ampgrad.demo", "--steps", "1", **options)
    assert "Held-out loss" in output


@pytest.mark.parametrize(
    ("python", "name", "version", "works"),
    [
        ("3.11", "flax", "0.12.8", True),
        ("3.12", "flax", "0.12.8", False),
        ("3.12", "flax", "0.12.9", False),
        ("3.13", "flax", "0.12.10", True),
        ("3.12", "jax", "0.11.2", True),
        ("3.12", "jax", "0.12.2", False),
    ],
)
def test_the_bounds_allow_only_what_works(python, name, version, works):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = [
        bound.specifier
        for bound in map(Requirement, listed)
        if bound.name == name
        and (not bound.marker or bound.marker.evaluate({"python_version": python}))
    ]
    assert all(version in bound for bound in bounds) == works


def test_matplotlib_is_only_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "matplotlib" not in {Requirement(x).name for x in project["dependencies"]}
    assert [Requirement(x).name for x in project["optional-dependencies"]["plot"]] == ["matplotlib"]


@pytest.mark.slow
def test_importing_starts_no_backend():
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # The demo's model is written in it.
    broken_backend = os.environ | {"JAX_PLATFORMS": "no_such_platform"}
    code = "import ampgrad, ampgrad.demo.cli; print(ampgrad.mixed_precision.__name__)"
    assert check(sys.executable, "-c", code, cwd=ROOT, env=broken_backend) == "mixed_precision\n"


@pytest.mark.slow
def test_plain_jax_programs_load_no_other_library():
    code = """
import sys, jax, jax.numpy as jnp, numpy, optax
loaded = lambda: {name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names
before = loaded()
import ampgrad
mesh = jax.make_mesh((1,), ("r",))
loss = ampgrad.autocast(lambda w: (w @ w).sum())
ampgrad.per_replica(loss, mesh, "r")(ampgrad.replicate(jnp.ones((2, 2)), mesh, "r"))
print(loaded() - before, before & {"charset_normalizer", "flax", "orbax", "rich"})
"""
    assert check(sys.executable, "-c", code, cwd=ROOT) == "{'ampgrad'} set()\n"
