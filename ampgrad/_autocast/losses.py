"""Tells the matmuls of a loss from those of a model's layers.

A layer's result is as good as its 16-bit operands. But a loss also writes picks, sums and distances
as matmuls, and subtracts their large results from one another. No name or shape shows which is
which, so this goes by the meanings of the operands and of the result.
"""

from collections.abc import Iterable, Sequence

from ampgrad._autocast.matmuls import is_vector
from ampgrad._autocast.meanings import Meanings
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import Step, Value


def find_loss_matmuls(meanings: Meanings, fed: Sequence[Value]) -> set[Step]:
    """`fed` are the outputs that more layers will take."""
    transposed = _find_transposed(meanings.flow)
    forward = [step for step in meanings.matmuls if step not in transposed]
    found = {step for step in forward if step.name in MATMULS and _needs_digits(step, meanings)}
    rest = [step for step in forward if step not in found]
    possible = {step for step in rest if step.name in MATMULS and _may_be_in_loss(step, meanings)}
    # Before a layer, such a matmul is an embedding, a dispatch or attention.
    feeding = find_feeding(meanings.flow, (step for step in rest if step not in possible), fed)
    found.update(step for step in possible if step.results[0] not in feeding)

    tables = {meanings.origin(x) for step in found for x in step.operands if meanings.is_fixed(x)}
    return found | {
        step
        for step in transposed.intersection(meanings.matmuls)
        if step.name in MATMULS and not tables.isdisjoint(map(meanings.origin, step.operands))
    }


def find_feeding(flow: Flow, layers: Iterable[Step], fed: Sequence[Value]) -> set[Value]:
    """The numbers that reach `layers` or `fed`, other than as an index or a mask."""
    operands = [*fed, *(x for step in layers for x in step.operands)]
    return flow.before(operands, lambda _, __, result: result.is_float or result.is_quantized)


def _needs_digits(step: Step, meanings: Meanings) -> bool:
    """Even if layers follow."""
    (result,), (lhs, rhs) = step.results, step.operands[:2]
    if result in meanings.in_distances or result in meanings.factorized:
        return True
    if result in meanings.under_logarithms and not meanings.exponentials.isdisjoint((lhs, rhs)):
        return True
    return any(
        meanings.is_fixed(other)
        or other in meanings.terms
        or result in meanings.angles
        # Attention's biases are picked from a given table.
        or (result in meanings.logits and not meanings.is_given(other))
        for ours, other in ((lhs, rhs), (rhs, lhs))
        if _is_table(step, ours, other, meanings)
    )


def _may_be_in_loss(step: Step, meanings: Meanings) -> bool:
    (result,), (lhs, rhs) = step.results, step.operands[:2]
    for side, (ours, other) in enumerate(((lhs, rhs), (rhs, lhs))):
        is_expectation = other in meanings.exponentials and is_vector(step, side)
        if is_expectation or other in meanings.terms or meanings.origin(other) in meanings.logits:
            return True
        if _is_table(step, ours, other, meanings):
            return True
    if result in meanings.with_diagonals:
        return True
    if (lhs in meanings.activations) != (rhs in meanings.activations):  # One is a weight.
        return False
    is_compared = meanings.is_gram(step) and result in meanings.subtracted
    is_cosine = meanings.normalized.issuperset((lhs, rhs)) or result in meanings.in_cosines
    return is_cosine or is_compared or result in meanings.paired


def _is_table(step: Step, ours: Value, other: Value, meanings: Meanings) -> bool:
    """Whether `ours` picks from `other` or adds it up, other than for a mixture of experts."""
    if not meanings.is_fixed(ours) or meanings.is_identity(ours) or other in meanings.from_experts:
        return False
    # Equal rows or binary features, beside a weight, are a layer's input.
    is_filled = ours is step.operands[0] and not is_vector(step, 0) and meanings.is_filled(ours)
    is_binary = ours.is_mask and not meanings.flow.makers[ours]
    return not ((is_filled or is_binary) and meanings.is_given(other))


def _find_transposed(flow: Flow) -> set[Step]:
    """The backward pass of a gradient that the function takes itself."""

    def is_transposed(step: Step) -> bool:
        return any(
            (type(x).__name__, x.name) == ("Transform", "transpose") for x in step.names.stack
        )

    inside = (flow.inside(call) for call in flow.bodies if is_transposed(call))
    return set(filter(is_transposed, flow.named(MATMULS))).union(*inside)
