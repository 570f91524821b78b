"""Runs cuDNN's attention on a whole group, as one batch.

For one micro-batch after another, each operand and result would be copied, and a short kernel
fills the card less well. JAX's own rule for `vmap` mistakes some of its operands.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax

from ampgrad._jaxpr.ops import Op
from ampgrad._window.devices import is_on_several

_KERNELS = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
_EXTRAS = 3, 6, 7, 8, 9  # The places of the bias, the offsets and the page tables.


def can_join(op: Op) -> bool:
    """Whether an op is a cuDNN attention that can take a whole group as one batch.

    Each operand must be empty or have an entry for each row, and all rows must be on one device.
    """
    return (
        op.name in _KERNELS
        and not (op.params["dropout_rate"] or op.params.get("score_mod"))
        and not any(op.operands[index].size for index in _EXTRAS)
        and not any(map(is_on_several, op.operands))
    )


def run_joined(op: Op, stacks: Sequence[Any]) -> list[Any]:
    """Runs the attention once, on the rows of all the micro-batches of a group.

    All `stacks`, and the results, have a leading axis for the group.
    """
    joined = [lax.collapse(x, 0, 2) if x.size else x[0] for x in stacks]
    return [x.reshape(len(stacks[0]), -1, *x.shape[1:]) for x in op.bind(joined)]
