"""What only the whole program shows, found once before any body is rewritten."""

import functools
from collections.abc import Sequence
from typing import Any

from ampgrad._autocast import losses, sums
from ampgrad._autocast.meanings import Meanings
from ampgrad._autocast.policy import Policy
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import Step, Value, flattened


class Survey:
    """With `feeds_layers`, more of a model follows `body`."""

    def __init__(
        self, body: Any, policy: Policy, arguments: Sequence[Any] = (), feeds_layers: bool = False
    ) -> None:
        self.flow, self.policy = Flow(flattened(body)), policy
        self.meanings = Meanings(self.flow, arguments)
        self._fed = self.flow.program.outputs if feeds_layers else []
        found = losses.find_loss_matmuls(self.meanings, self._fed)
        self._in_loss = {step for step in found if step.name not in policy.moved}

    def is_in_loss(self, step: Step) -> bool:
        """Whether it is a matmul of the loss, or a custom function that has no others."""
        if not (self._in_loss and step.name in ("custom_jvp_call", "custom_vjp_call")):
            return step in self._in_loss
        inside = self.flow.inside(step).intersection(self.meanings.matmuls)
        return bool(inside) and inside <= self._in_loss

    def is_last(self, value: Value) -> bool:
        """Whether it reaches no layer."""
        return value not in self._feeding

    @functools.cached_property
    def learned(self) -> set[Value]:
        """What can have a gradient."""
        sources = *self.flow.program.inputs, *self.flow.constants
        return self.flow.after(
            (x for x in sources if x.is_float),
            lambda step, _, result: result.is_float and step.name != "stop_gradient",
        )

    @functools.cached_property
    def unrounded(self) -> set[Value]:
        """The 16-bit values that enter and leave calls in fp32: running sums and a loss's terms."""
        flow = self.flow
        sources = (x for step in flow.named(self.policy.sensitive) for x in step.results)
        computed = flow.after(
            filter(self.is_last, sources), lambda step, *_: step.name not in MATMULS
        )
        return sums.find_running_sums(flow) | {x for x in computed if x.is_half and self.is_last(x)}

    @functools.cached_property
    def _feeding(self) -> set[Value]:
        layers = (step for step in self.meanings.matmuls if step not in self._in_loss)
        return losses.find_feeding(self.flow, layers, self._fed)
