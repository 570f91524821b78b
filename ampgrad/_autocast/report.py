"""Counts what a function runs in each precision."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from ampgrad._autocast import flops, regions
from ampgrad._autocast.eight_bit_choice import WIDE_MARK
from ampgrad._autocast.matmuls import has_explicit_precision, is_sum_of_products
from ampgrad._autocast.policy import HAVE_BODIES
from ampgrad._autocast.tracing import trace
from ampgrad._base.models import Crossing
from ampgrad._base.tables import format_table
from ampgrad._jaxpr import eight_bits
from ampgrad._jaxpr.ops import Value


class Matmul(NamedTuple):
    """One matmul, convolution or cuDNN attention call in an `AutocastReport`.

    Attributes:
        scope: The named scopes around it, joined by `/`.
        primitive: The name of its JAX primitive.
        dtype: The name of its wider operand's dtype, or of the one that its algorithm casts to.
        flops: Its multiplications and additions, over all its runs.
        reason: Why it is not in 16 bits or, under `matmuls`, not in 8. Empty if that is not known.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> mixed = ampgrad.autocast(lambda x: jnp.matmul(x, x, precision="highest"))
        >>> (matmul,) = ampgrad.autocast_report(mixed, jnp.ones((4, 4))).matmuls
        >>> matmul.dtype, matmul.flops, matmul.reason
        ('float32', 128, 'explicit precision')
    """

    scope: str
    primitive: str
    dtype: str
    flops: int
    reason: str


@dataclasses.dataclass(frozen=True)
class AutocastReport:
    """What `autocast_report` returns. Print it for a summary.

    Attributes:
        operations: For each primitive, its number of runs in each dtype. Those on integers alone
            are left out, except for quantized matmuls.
        matmuls: Every matmul and convolution, with its FLOPs over all its runs.
        note: Says so if the default device gains nothing from the 8-bit matmuls.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> report = ampgrad.autocast_report(ampgrad.autocast(lambda x: x @ x), jnp.ones((4, 4)))
        >>> report.half_share, report.matmul_flops, report.operations["dot_general"]
        (1.0, 128, {'bfloat16': 1})
    """

    operations: dict[str, dict[str, int]]
    matmuls: tuple[Matmul, ...]
    note: str = ""

    @property
    def matmul_flops(self) -> int:
        """The FLOPs of all matmuls and convolutions."""
        return sum(matmul.flops for matmul in self.matmuls)

    @property
    def half_share(self) -> float:
        """The share of matmul FLOPs with both operands in 16 bits or fewer; 0 without matmuls."""
        return self._measure_share(_is_narrow)

    @property
    def eight_bit_share(self) -> float:
        """The share of matmul FLOPs with both operands in 8 bits or fewer; 0 without matmuls."""
        return self._measure_share(_has_8_bits)

    def _measure_share(self, counts: Callable[[str], bool]) -> float:
        counted = sum(matmul.flops for matmul in self.matmuls if counts(matmul.dtype))
        return counted / self.matmul_flops if counted else 0.0

    def __str__(self) -> str:
        dtypes = sorted({dtype for runs in self.operations.values() for dtype in runs})
        counts = [
            [name, *(f"{runs[dtype]:,}" if dtype in runs else "-" for dtype in dtypes)]
            for name, runs in sorted(self.operations.items())
        ]
        others: dict[tuple[str, ...], int] = collections.Counter()
        # Under `matmuls`, every choice is listed.
        lists_all = eight_bits.dot_p.name in self.operations or any(
            x.reason and _is_narrow(x.dtype) for x in self.matmuls
        )
        for scope, primitive, dtype, count, reason in self.matmuls:
            if lists_all or not _is_narrow(dtype):
                others[scope or "-", primitive, dtype, reason or "-"] += count
        largest = sorted(others.items(), key=lambda entry: -entry[1])
        # Rounded down, so that 100% means all.
        half, eight = (math.floor(1000 * x) / 10 for x in (self.half_share, self.eight_bit_share))
        has_8_bits = any(_has_8_bits(matmul.dtype) for matmul in self.matmuls)
        width = "16 bits or fewer" if has_8_bits else "16 bits"
        sections = [
            f"{half}% of {self.matmul_flops:,} matmul FLOPs run in {width}.",
            f"{eight}% run in 8 bits. {self.note}".strip() if lists_all else "",
            format_table(
                ["Scope", "Matmul" if lists_all else "Not in 16 bits", "dtype", "Reason", "FLOPs"],
                [[*key, f"{count:,}"] for key, count in largest],
            ),
            format_table(["Primitive", *dtypes], counts),
        ]
        return "\n\n".join(filter(None, sections))


def autocast_report(
    fn: Callable[..., object], /, *args: object, **kwargs: object
) -> AutocastReport:
    """Traces `fn(*args, **kwargs)`, without running it, and counts its operations by precision.

    `fn` may be any function: the result of `autocast`, its gradient, or a whole training step.
    An operation counts under its widest float operand. Unused ones are left out, a `scan`'s body
    counts for each step and a Pallas kernel for each point of its grid, and a `while_loop`'s body
    and every branch of a `cond` count once.

    A matmul with an algorithm, such as `BF16_BF16_F32`, counts under the dtype that the algorithm
    multiplies in. FP8 and int8 matmuls count towards the 16-bit share, unless their operands were
    dequantized first. cuDNN attention counts as the same attention written with `einsum`.

    Args:
        fn: The function to describe.
        *args: Its arguments, whose arrays may be `jax.ShapeDtypeStruct`s. They are not changed.
        **kwargs: Its keyword arguments.

    Returns:
        An `AutocastReport`. Print it for a summary, or read its fields, such as `half_share`.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> mixed = ampgrad.autocast(lambda x, w: jnp.exp(x @ w))
        >>> print(ampgrad.autocast_report(mixed, jnp.ones((8, 4)), jnp.ones((4, 4))))
        100.0% of 256 matmul FLOPs run in 16 bits.
        <BLANKLINE>
        Primitive             bfloat16  float32
        convert_element_type  1         2
        dot_general           1         -
        exp                   -         1
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} is not callable. Call autocast_report(fn, *args).")
    crossing = Crossing()
    with crossing.open():
        jaxpr = trace(fn, args, kwargs, crossing).jaxpr.jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)

    operations: dict[str, dict[str, int]] = {}
    matmuls = []
    for eqn, path, runs in _walk_leaves(jaxpr, (), 1):
        name, operands = eqn.primitive.name, [Value.from_aval(var.aval) for var in eqn.invars]
        is_matmul = flops.is_matmul(name)
        floats = [operand.dtype for operand in operands if operand.is_float]
        if not floats and not (is_matmul and all(x.is_quantized for x in operands[:2])):
            continue
        widest = flops.find_dtype(eqn) if is_matmul else max(floats, key=lambda x: x.itemsize)
        dtype = jnp.dtype(widest).name
        by_dtype = operations.setdefault(name, {})
        by_dtype[dtype] = by_dtype.get(dtype, 0) + runs
        if is_matmul:
            marks = [part for part in path if part.startswith(WIDE_MARK)]
            reason = "".join(marks[-1:]).removeprefix(WIDE_MARK)
            reason = reason if _is_narrow(dtype) else _explain_precision(eqn, path)
            scope = "/".join(x for x in path if x not in (regions.MARK, regions.LOSS_MARK, *marks))
            matmuls.append(Matmul(scope, name, dtype, runs * flops.count(eqn), reason))
    return AutocastReport(operations, tuple(matmuls), _note_gain(matmuls))


def _note_gain(matmuls: list[Matmul]) -> str:
    """Returns a sentence if the default device has no unit for some of the 8-bit matmuls."""
    narrow = [jnp.dtype(x.dtype) for x in matmuls if _has_8_bits(x.dtype)]
    if not narrow:
        return ""
    formats = {"fp8" if jnp.issubdtype(x, jnp.floating) else "int8" for x in narrow}
    device = jax.devices()[0]
    lacking = " or ".join(sorted(formats - _list_formats(device)))
    return lacking and (
        f"This device ({device.device_kind}) has no {lacking} matmuls: the numbers are the same, "
        "but there is no gain."
    )


def _list_formats(device: Any) -> set[str]:
    """Returns the 8-bit formats in which a device multiplies."""
    kind = device.device_kind
    if device.platform == "gpu" and "cuda" in device.client.platform_version:
        needed = {"int8": 7.5, "fp8": 8.9}
        return {name for name, x in needed.items() if float(device.compute_capability) >= x}
    if kind.startswith(("TPU7", "AMD Instinct MI3")):
        return {"fp8", "int8"}
    return {"int8"} if kind.startswith(("TPU v5", "TPU v6")) else set()


def _has_8_bits(dtype: str) -> bool:
    return jnp.dtype(dtype).itemsize == 1


def _is_narrow(dtype: str) -> bool:
    return jnp.dtype(dtype).itemsize <= 2


def _walk_leaves(
    jaxpr: Any, outer: regions.Path, runs: int
) -> Iterator[tuple[JaxprEqn, regions.Path, int]]:
    """Yields each equation that is not a call, with its scopes and how often it runs."""
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        path = outer + regions.read_path(eqn.source_info.name_stack)
        bodies = list(jaxprs_in_params(params))
        if not bodies or name.startswith(("reduce", "scatter", "select_and")):  # Not calls.
            yield eqn, path, runs
            continue
        repeats = params["length"] if name == "scan" else 1
        if name == "shard_map":
            repeats = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        if name == "pallas_call":  # An axis whose length is an array counts once.
            repeats = math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int))
        if name not in HAVE_BODIES:
            path += (f"{name}()",)
        for body in bodies:
            yield from _walk_leaves(body, path, runs * repeats)


def _explain_precision(eqn: JaxprEqn, path: regions.Path) -> str:
    """Returns why a matmul is not in 16 bits, or an empty string if that is not known."""
    if regions.LOSS_MARK in path:
        return "pick, sum or distance"
    if regions.MARK in path:
        return "kept in fp32"
    if calls := [part for part in path if part.endswith("()")]:
        return f"inside {calls[0][:-2]}"
    if is_sum_of_products(eqn.primitive.name, eqn.params, flops.list_shapes(eqn.invars)):
        return "inner or outer product"
    if has_explicit_precision(eqn.params):
        return "explicit precision"
    return ""
