"""Tells the matmuls of a loss from those of a model's layers.

A layer's result is as good as its 16-bit operands. But a loss also writes picks, sums and distances
as matmuls, and subtracts their large results from one another. No name or shape shows which is
which, so this goes by the meanings of the operands and of the result.
"""

from collections.abc import Iterable, Sequence

from ampgrad._autocast.matmuls import is_vector
from ampgrad._autocast.meanings import Meanings
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.primitives import MATMULS


def find_loss_matmuls(meanings: Meanings, fed: Sequence[Value]) -> set[Op]:
    """Returns the matmuls that belong to a loss, and those of their backward pass.

    `fed` are the outputs of the program that more layers will take.
    """
    transposed = _find_transposed(meanings.flow)
    forward = [op for op in meanings.matmuls if op not in transposed]
    found = {op for op in forward if op.name in MATMULS and _needs_digits(op, meanings)}
    rest = [op for op in forward if op not in found]
    possible = {op for op in rest if op.name in MATMULS and _may_be_in_loss(op, meanings)}
    # Before a layer, such a matmul is an embedding, a dispatch or attention.
    feeding = find_feeding(meanings.flow, (op for op in rest if op not in possible), fed)
    found.update(op for op in possible if op.results[0] not in feeding)

    tables = {meanings.find_source(x) for op in found for x in op.operands if meanings.is_fixed(x)}
    return found | {
        op
        for op in transposed.intersection(meanings.matmuls)
        if op.name in MATMULS and not tables.isdisjoint(map(meanings.find_source, op.operands))
    }


def find_feeding(flow: Flow, layers: Iterable[Op], fed: Sequence[Value]) -> set[Value]:
    """Returns the values that reach `layers` or `fed` as numbers, and not as an index or a mask."""
    operands = [*fed, *(x for op in layers for x in op.operands)]
    return flow.follow_back(operands, lambda _, __, result: result.is_float or result.is_quantized)


def _needs_digits(op: Op, meanings: Meanings) -> bool:
    """Whether a matmul needs fp32 even if layers follow it, as a distance or an angle does."""
    (result,), (lhs, rhs) = op.results, op.operands[:2]
    if result in meanings.in_distances or result in meanings.factorized:
        return True
    if result in meanings.under_logarithms and not meanings.exponentials.isdisjoint((lhs, rhs)):
        return True
    return any(
        meanings.is_fixed(other)
        or other in meanings.loss_terms
        or result in meanings.angles
        # Attention's biases are picked from a given table.
        or (result in meanings.logits and not meanings.is_given(other))
        for ours, other in ((lhs, rhs), (rhs, lhs))
        if _is_table(op, ours, other, meanings)
    )


def _may_be_in_loss(op: Op, meanings: Meanings) -> bool:
    """Whether a matmul looks like a loss's: a pick, an expectation, a cosine or a comparison.

    It is one only if no layer follows it.
    """
    (result,), (lhs, rhs) = op.results, op.operands[:2]
    for side, (ours, other) in enumerate(((lhs, rhs), (rhs, lhs))):
        is_expectation = other in meanings.exponentials and is_vector(op, side)
        if (
            is_expectation
            or other in meanings.loss_terms
            or meanings.find_source(other) in meanings.logits
        ):
            return True
        if _is_table(op, ours, other, meanings):
            return True
    if result in meanings.with_diagonals:
        return True
    if (lhs in meanings.activations) != (rhs in meanings.activations):  # One is a weight.
        return False
    is_compared = meanings.is_gram(op) and result in meanings.subtracted
    is_cosine = meanings.normalized.issuperset((lhs, rhs)) or result in meanings.in_cosines
    return is_cosine or is_compared or result in meanings.paired


def _is_table(op: Op, ours: Value, other: Value, meanings: Meanings) -> bool:
    """Whether the operand `ours` is a fixed table that picks from `other` or adds it up.

    Combining the results of experts does not count.
    """
    if not meanings.is_fixed(ours) or meanings.is_identity(ours) or other in meanings.from_experts:
        return False
    # Equal rows or binary features, beside a weight, are a layer's input.
    is_filled = ours is op.operands[0] and not is_vector(op, 0) and meanings.is_filled(ours)
    is_binary = ours.is_mask and not meanings.flow.makers[ours]
    return not ((is_filled or is_binary) and meanings.is_given(other))


def _find_transposed(flow: Flow) -> set[Op]:
    """Returns the ops in the backward pass of a gradient that the function takes itself."""

    def is_transposed(op: Op) -> bool:
        return any((type(x).__name__, x.name) == ("Transform", "transpose") for x in op.names.stack)

    inside = (flow.find_inside(call) for call in flow.bodies if is_transposed(call))
    return set(filter(is_transposed, flow.find_ops(MATMULS))).union(*inside)
