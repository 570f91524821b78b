"""What only the whole program shows, found once before any body is rewritten."""

import functools
from collections.abc import Sequence
from typing import Any

from ampgrad._autocast import losses, sums
from ampgrad._autocast.meanings import Meanings
from ampgrad._autocast.policy import Policy
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.ops import Op, Value, flatten
from ampgrad._jaxpr.primitives import MATMULS


class Survey:
    """Finds a program's loss, the values that can have a gradient, and those to leave unrounded.

    With `feeds_layers`, more layers of a model follow `body`.
    """

    def __init__(
        self, body: Any, policy: Policy, arguments: Sequence[Any] = (), feeds_layers: bool = False
    ) -> None:
        self.flow, self.policy = Flow(flatten(body)), policy
        self.meanings = Meanings(self.flow, arguments)
        self._fed = self.flow.program.outputs if feeds_layers else []
        found = losses.find_loss_matmuls(self.meanings, self._fed)
        self._in_loss = {op for op in found if op.name not in policy.reclassed}

    def is_in_loss(self, op: Op) -> bool:
        """Whether an op is a matmul of the loss, or a custom function whose matmuls all are."""
        if not (self._in_loss and op.name in ("custom_jvp_call", "custom_vjp_call")):
            return op in self._in_loss
        inside = self.flow.find_inside(op).intersection(self.meanings.matmuls)
        return bool(inside) and inside <= self._in_loss

    def is_last(self, value: Value) -> bool:
        """Whether `value` reaches no further layer."""
        return value not in self._feeding

    @functools.cached_property
    def learned(self) -> set[Value]:
        """The values that can have a gradient."""
        sources = *self.flow.program.inputs, *self.flow.constants
        return self.flow.follow_forward(
            (x for x in sources if x.is_float),
            lambda op, _, result: result.is_float and op.name != "stop_gradient",
        )

    @functools.cached_property
    def unrounded(self) -> set[Value]:
        """The 16-bit values that enter and leave calls in fp32: running sums and a loss's terms."""
        flow = self.flow
        sources = (x for op in flow.find_ops(self.policy.sensitive) for x in op.results)
        computed = flow.follow_forward(
            filter(self.is_last, sources), lambda op, *_: op.name not in MATMULS
        )
        return sums.find_running_sums(flow) | {x for x in computed if x.is_half and self.is_last(x)}

    @functools.cached_property
    def _feeding(self) -> set[Value]:
        """The values that reach a layer."""
        layers = (op for op in self.meanings.matmuls if op not in self._in_loss)
        return losses.find_feeding(self.flow, layers, self._fed)
