"""Chooses the matmuls that run in 8 bits: the large ones of an activation and a weight."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from jax import lax

from ampgrad._autocast import regions
from ampgrad._autocast.matmuls import has_explicit_precision
from ampgrad._autocast.survey import Survey
from ampgrad._jaxpr import eight_bits
from ampgrad._jaxpr.dot_axes import measure_axes
from ampgrad._jaxpr.eight_bit_math import INPUT, WEIGHT
from ampgrad._jaxpr.eight_bit_rounding import LONGEST_ROW
from ampgrad._jaxpr.ops import Op
from ampgrad._jaxpr.primitives import DOTS

# Begins the name of a scope that tells the report why a matmul stays in 16 bits.
WIDE_MARK = "16 bits: "
_NAMED = "named in half_scopes"
_SHORTEST_SIDE = 256  # Of a weight. Narrower ones, such as adapters, cannot repay their casts.


def narrow_or_mark(op: Op, original: Op, survey: Survey, path: regions.Path, in_rule: bool) -> None:
    """Turns a 16-bit matmul into an 8-bit one, or else notes on it why not.

    `original` is the op as the survey saw it, and `in_rule` whether a custom derivative holds it.
    """
    is_named = any(regions.is_within(path, scope) for scope in survey.policy.half_scopes)
    if is_named or WIDE_MARK + _NAMED in path:  # The latter is from an inner `autocast`.
        reason = _NAMED
    else:
        # A rule's own passes are traced apart, and could be narrowed differently.
        reason = "custom derivative" if in_rule else _explain_width(original, survey)
    if reason:
        op.names = op.names.extend(WIDE_MARK + reason)
        return
    format = survey.policy.matmuls
    roles = (INPUT, WEIGHT) if _find_weight(original, survey) else (WEIGHT, INPUT)
    # In trained models, a few tokens leave a gated unit with features that no rotation evens out.
    if format == "int8" and original.operands[roles.index(INPUT)] in survey.meanings.gated:
        format = eight_bits.INT8_DERIVATIVES
        op.names = op.names.extend(WIDE_MARK + "gated input; gradients in int8")
    op.primitive, op.params = eight_bits.dot_p, op.params | {"format": format, "roles": roles}


def _explain_width(op: Op, survey: Survey) -> str:
    """Returns why a matmul stays in 16 bits, or nothing if it need not."""
    meanings, (result,) = survey.meanings, op.results
    if op.name not in DOTS:
        return "convolution" if op.name.startswith("conv") else "ragged"
    if has_explicit_precision(op.params):
        return "explicit precision"
    if result.aval.sharding.spec.unreduced:
        return "unreduced"
    side = _find_weight(op, survey)
    mixing = meanings.exponentials if side is None else meanings.probabilities
    if any(x in mixing and x in meanings.activations for x in op.operands):
        return "attention or routing"
    if any(map(meanings.is_fixed, op.operands)):
        return "embedding or pick"
    if side is None:
        return "attention or routing" if result in meanings.logits else "no weight"
    if survey.is_last(result):
        return "output layer"
    return "router" if result in meanings.scores else _explain_size(op, side, survey.policy.matmuls)


def _explain_size(op: Op, side: int, format: str | None) -> str:
    shape = op.operands[side].shape
    _, *lengths = measure_axes(shape, side, op.params)
    if min(lengths) < _SHORTEST_SIDE or not math.prod(shape):
        return "small"
    return "too long for int32 sums" if format == "int8" and max(lengths) > LONGEST_ROW else ""


def _find_weight(op: Op, survey: Survey) -> int | None:
    """Returns the weight's side. If a batch looks like one too, the model's habit decides."""
    meanings = survey.meanings
    sides = meanings.weight_side, 1 - meanings.weight_side
    return next((side for side in sides if meanings.is_weight(op.operands[side])), None)


def undo(ops: Iterable[Op]) -> None:
    """Turns back the 8-bit matmuls among `ops`, which an inner `autocast` has made."""
    for op in ops:
        if op.primitive is eight_bits.dot_p:
            op.primitive, op.params = lax.dot_general_p, eight_bits.drop_own_params(op.params)


def teach_policy(op: Op) -> None:
    """Has a checkpoint's policy, such as `dots_saveable`, take 8-bit matmuls for what they were."""
    if policy := op.params["policy"]:
        op.params = op.params | {"policy": _translate(policy)}


@functools.lru_cache(maxsize=64)  # JAX's caches know a policy by its identity.
def _translate(policy: Callable[..., Any]) -> Callable[..., Any]:
    def translated(primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is eight_bits.dot_p:
            primitive, params = lax.dot_general_p, eight_bits.drop_own_params(params)
        return policy(primitive, *avals, **params)

    return translated
