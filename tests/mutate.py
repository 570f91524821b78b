"""Shows that the tests can fail: breaks the step in one place at a time, and runs them.

    python -m tests.mutate --count 40 --seed 0

It works on a copy of the repository, and exits with 1 if the tests pass with any mutant. The
slow and exhaustive ones run only for a mutant that the others miss.
"""

import argparse
import ast
import copy
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = "_step", "_parts", "_sync", "_guards", "_base/finite.py", "_base/gate.py"
# A run ends at its first failure, so the tests that are nearest to the mutant come first.
OF_SYNCS = "sync", "properties", "released", "comm", "meshes", "step", "precision", "accumulation"
OF_OTHERS = "accumulation", "precision", "step", "properties", "released", "sync", "comm", "meshes"
LAST = "steering", "memory"
SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.GtE: ast.Gt,
    ast.Gt: ast.GtE,
    ast.LtE: ast.Lt,
    ast.Lt: ast.LtE,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
GUARDS = {"jnp.where", "lax.select", "optax.tree.where", "trees.zero_unless"}


def variants(node):
    """Wrong forms of one expression or statement."""
    changed = copy.deepcopy(node)
    if isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        changed.ops[0] = SWAPS[type(node.ops[0])]()
        yield changed
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (node.left, node.right)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert | ast.Not):
        yield node.operand
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in GUARDS:
        yield from (x for x in node.args[1:] if not isinstance(x, ast.Starred))
    elif isinstance(node, ast.AugAssign):
        yield ast.Pass()


def mutants():
    """Each as its file, a description, and the new content of that file."""
    for source in (ROOT / "ampgrad" / name for name in SOURCES):
        for path in sorted(source.rglob("*.py")) or [source]:
            text = path.read_text("utf-8")
            for node in ast.walk(ast.parse(text)):
                for variant in variants(node):
                    place = path.relative_to(ROOT)
                    change = f"{ast.unparse(node)}  ->  {ast.unparse(variant)}"
                    yield place, f"{place}:{node.lineno}: {change}", mutated(text, node, variant)


def mutated(text, node, variant):
    lines = text.encode().splitlines(keepends=True)  # Offsets count bytes.
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    new = ast.unparse(variant)
    return before + (new if isinstance(variant, ast.stmt) else f"({new})").encode() + after


def first_failure(folder, tests, marks="not slow and not exhaustive"):
    """The test that fails, or `None`."""
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", "-rfE", "-m", marks]
    command += [f"tests/{name}" for name in (*tests, *LAST)]
    try:
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1800)
    except subprocess.TimeoutExpired:
        return "a hang"
    failed = [line for line in ran.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return None if ran.returncode == 0 else failed[0].split()[1] if failed else "a crash"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutate", description=__doc__)
    parser.add_argument("--count", type=int, default=40, help="mutants to draw (default: 40)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="text that a mutant's description must hold")
    flags = parser.parse_args()
    found = [mutant for mutant in mutants() if flags.only in mutant[1]]
    drawn = random.Random(flags.seed).sample(found, min(flags.count, len(found)))

    with tempfile.TemporaryDirectory() as temporary:
        folder, survivors = Path(temporary, "ampgrad"), 0
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        (ROOT / "build").mkdir(exist_ok=True)
        os.symlink(ROOT / "build", folder / "build")  # For the cache of compiled programs.
        if failure := first_failure(folder, OF_OTHERS):
            parser.exit(2, f"The tests fail without any mutant: {failure}\n")
        for path, description, text in drawn:
            (folder / path).write_bytes(text)
            tests = OF_SYNCS if "sync" in path.parts else OF_OTHERS
            failure = first_failure(folder, tests)
            if not failure and (failure := first_failure(folder, tests, "slow or exhaustive")):
                failure += ", which only `make test-all` runs"
            shutil.copy(ROOT / path, folder / path)
            survivors += failure is None
            print(
                f"{description}\n    {f'caught by {failure}' if failure else 'SURVIVED'}",
                flush=True,
            )
    print(f"{len(drawn) - survivors} of {len(drawn)} were caught, drawn from {len(found)}.")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
