"""What a program's values are, going by how each is made and what becomes of it."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._autocast import flops
from ampgrad._autocast.matmuls import is_layer
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.flow import Flow, through
from ampgrad._jaxpr.primitives import DRAWS, LINEAR_COLLECTIVES, MATMULS, MOVEMENT, SELECTION, names
from ampgrad._jaxpr.steps import Step, Value

_MOVES = MOVEMENT | LINEAR_COLLECTIVES | names("name pvary reshard sharding_constraint tile")
_VIEWS = _MOVES - names("concatenate dynamic_update_slice gather pad")
_ADDITIONS = names("add add_any sub")
_PRODUCTS = names("mul div")
_SUMS = names("cumsum reduce_sum")
_TAKE_INDICES = names("dynamic_slice dynamic_update_slice gather scatter scatter-add")
_GIVE_INDICES = names("argmax argmin sort top_k")
# A larger constant is taken for a weight, without being read.
_LARGEST_TABLE = 2**20


class Meanings:
    """`arguments` are the caller's arrays. Their values decide nothing, as under `jit`."""

    def __init__(self, flow: Flow, arguments: Sequence[Any]) -> None:
        self.flow, self.arguments = flow, arguments

    def origin(self, value: Value) -> Value:
        """What `value` is a view or a multiple of."""
        while len(makers := self.flow.makers[value]) == 1:
            (step,) = makers
            arrays = [x for x in step.operands if x.size > 1]
            if step.name in _VIEWS:
                value = step.operands[0]
            elif step.name in _PRODUCTS and len(arrays) == 1:
                (value,) = arrays
            else:
                break
        return value

    def is_given(self, value: Value) -> bool:
        return not self.flow.makers[self.origin(value)]

    def is_gram(self, matmul: Step) -> bool:
        return self.origin(matmul.operands[0]) is self.origin(matmul.operands[1])

    def is_fixed(self, value: Value) -> bool:
        """Whether it is made of comparisons, positions and tables, as a one-hot or a window is."""
        return value not in self._data

    def is_identity(self, value: Value) -> bool:
        origin = self.origin(value)
        if len(origin.shape) != 2 or not self.is_fixed(origin):
            return False
        if origin in self._tables:
            return np.array_equal(self._tables[origin], np.eye(*origin.shape))
        return any(
            step.name == "eq"
            and all(x in self._positions and x.shape == origin.shape for x in step.operands)
            for step in self.flow.makers[origin]
        )

    def is_filled(self, value: Value) -> bool:
        """Whether it is known to hold one number throughout."""
        return value.fill is not None or np.unique(self._tables.get(value, ())).size == 1

    @functools.cached_property
    def matmuls(self) -> list[Step]:
        """Those with the shape of a layer's, and kernels."""
        return [
            step
            for step in self.flow.steps
            if is_layer(step)
            or (step.name not in MATMULS and flops.is_matmul(step.name))
            or step.name == "pallas_call"
        ]

    # How a value is made.

    @functools.cached_property
    def activations(self) -> set[Value]:
        return self.flow.after(_results(self.matmuls), lambda *_: True)

    @functools.cached_property
    def from_experts(self) -> set[Value]:
        """The results of a batch of matmuls."""
        batched = self._made_by("dot_general", lambda step: step.params["dimension_numbers"][1][0])
        sources = *batched, *self._made_by("ragged_dot_general")
        return self.flow.after(sources, through(_MOVES | names("add")))

    @functools.cached_property
    def exponentials(self) -> set[Value]:
        """Such as probabilities."""
        passing = _MOVES | _PRODUCTS | names("select_n")
        return self.flow.after(self._made_by("exp exp2"), through(passing))

    @functools.cached_property
    def terms(self) -> set[Value]:
        """Log-probabilities and errors, which losses add up."""
        softplus = self.flow.after(self._made_by("log1p"), _is_linear)
        differences = self.flow.after(self._made_by("sub"), through(_MOVES))

        def is_log_sigmoid(step: Step) -> bool:
            """Softplus alone is an activation."""
            is_whole = all(x.size == step.results[0].size for x in step.operands)
            return is_whole and not softplus.isdisjoint(step.operands)

        def passes(step: Step, operand: Value, result: Value) -> bool:
            if step.name in MATMULS:
                return any(map(self.is_fixed, step.operands[:2]))
            if step.name in _PRODUCTS:  # Not as a factor or a divisor, as a norm's variance is.
                return operand.size == result.size and not _is_divisor(step, operand)
            return result.is_float and step.name in passing

        passing = _MOVES | _ADDITIONS | _SUMS | SELECTION
        sources = (
            *self._made_by("log"),
            *self._made_by("neg sub", is_log_sigmoid),
            *self._made_by("abs", lambda step: step.operands[0] in differences),
            *self._squares_of(differences),
        )
        return self.flow.after((x for x in sources if not self.is_fixed(x)), passes)

    @functools.cached_property
    def normalized(self) -> set[Value]:
        norms = self._norms
        scaled = self._made_by("mul div", lambda step: len(norms.intersection(step.operands)) == 1)
        return self.flow.after(scaled, _is_scaling)

    # What becomes of a value.

    @functools.cached_property
    def logits(self) -> set[Value]:
        return self.flow.before(self._taken_by("exp exp2 reduce_max"), _is_linear)

    @functools.cached_property
    def angles(self) -> set[Value]:
        return self.flow.before(self._taken_by("cos sin"), _is_linear)

    @functools.cached_property
    def under_logarithms(self) -> set[Value]:
        passing = _MOVES | _PRODUCTS | _SUMS | SELECTION | names("add")
        return self.flow.before(self._taken_by("log log2"), through(passing))

    @functools.cached_property
    def subtracted(self) -> set[Value]:
        return self.flow.before(self._taken_by("sub"), _is_linear)

    @functools.cached_property
    def with_diagonals(self) -> set[Value]:
        """Those whose diagonal or trace is taken."""
        masked = self._taken_by("mul select_n", lambda x: any(map(self.is_identity, x.operands)))
        return self.flow.before(masked, _is_scaling)

    @functools.cached_property
    def paired(self) -> set[Value]:
        """Square ones whose own rows are their labels, as in a contrastive loss."""
        picked = self._taken_by("gather", lambda step: self.is_fixed(step.operands[1]))
        found = self.flow.before([*picked, *self.with_diagonals], _is_linear)
        return {x for x in found if len(x.shape) > 1 and x.shape[-1] == x.shape[-2]}

    @functools.cached_property
    def factorized(self) -> set[Value]:
        """Their errors grow by their condition number."""
        return self.flow.before(self._taken_by("cholesky eig eigh lu qr svd"), _is_linear)

    @functools.cached_property
    def in_distances(self) -> set[Value]:
        """As ab is in a² + b² - 2ab, or in a covariance: a small difference of large numbers."""
        means = self.flow.after(self._made_by("reduce_sum"), _is_scaling)
        moments = (
            *self._squared_norms,
            *self._squares_of(means | self._norms),
            *self._products_of(means),
            *self.with_diagonals.intersection(self._made_by("dot_general", self.is_gram)),
        )
        large = self.flow.after(moments, _is_linear)
        sums = self._taken_by("add sub", lambda step: step.results[0] in large)
        return self.flow.before(sums, _is_linear)

    @functools.cached_property
    def in_cosines(self) -> set[Value]:
        """As ab is in ab / (|a| |b|), or in ab / |a| / |b|."""
        norms = self._norms
        pairs = self.flow.after(self._products_of(norms), through(_MOVES | SELECTION | _ADDITIONS))
        once = {*self._taken_by("div", lambda step: step.operands[1] in norms)}
        dividends = self._taken_by(
            "div",
            lambda x: x.operands[1] in pairs or (x.operands[1] in norms and x.results[0] in once),
        )
        return self.flow.before(dividends, _is_scaling)

    @functools.cached_property
    def _data(self) -> set[Value]:
        flow = self.flow
        given = (x for x in flow.constants if x not in self._tables)
        sources = *flow.program.inputs, *given, *_results(flow.named(DRAWS | {"get"}))

        def passes(step: Step, operand: Value, result: Value) -> bool:
            if step.name in _PRODUCTS and operand.size < result.size:
                # A weight for each row leaves a one-hot what it is. A router's gate does not.
                is_weight = any(x.size == result.size for x in step.operands)
                return not is_weight or operand in self.activations
            if step.name in _TAKE_INDICES:
                return operand.is_float or operand is step.operands[0]
            return result.is_float or not (result.is_mask or step.name in _GIVE_INDICES)

        return flow.after((x for x in sources if not x.is_mask), passes)

    @functools.cached_property
    def _tables(self) -> dict[Value, np.ndarray]:
        pairs = self.flow.constants.items()
        return {x: np.asarray(jax.device_get(y)) for x, y in pairs if self._is_table(x, y)}

    def _is_table(self, value: Value, array: Any) -> bool:
        """Whether a constant is whole, sparse or symmetric, as no trained weight is."""
        is_readable = not is_traced(array) and getattr(array, "is_fully_addressable", True)
        is_real = value.is_float and jnp.issubdtype(value.dtype, jnp.floating)
        if not (is_readable and is_real and 0 < value.size <= _LARGEST_TABLE):
            return False
        rivals = [x for x in self.arguments if getattr(x, "shape", None) == value.shape]
        if any(x is array for x in rivals):
            return False
        array = np.asarray(jax.device_get(array))
        sizes = np.abs(array).ravel()
        is_plain = (
            np.array_equal(sizes, sizes[::-1])
            or np.array_equal(sizes, np.round(sizes))
            or 2 * np.count_nonzero(sizes == sizes.min()) >= sizes.size > 2
        )
        copied = (x for x in rivals if isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMmc")
        return is_plain and not any(np.array_equal(x.astype(array.dtype), array) for x in copied)

    @functools.cached_property
    def _positions(self) -> set[Value]:
        return self.flow.after(self._made_by("iota"), through(names("add")))

    @functools.cached_property
    def _squared_norms(self) -> list[Value]:
        squares = self.flow.after(
            self._made_by("integer_pow mul pow square", _is_square), _is_scaling
        )
        return [
            *self._made_by("reduce_sum", lambda step: step.operands[0] in squares),
            *self._made_by("dot_general", lambda step: _is_square(step) and not is_layer(step)),
        ]

    @functools.cached_property
    def _norms(self) -> set[Value]:
        passing = _MOVES | SELECTION | _ADDITIONS | _PRODUCTS

        def guards(step: Step, operand: Value, _: Value) -> bool:
            """As an epsilon does."""
            others = (x for x in step.operands if x is not operand and x.size > 1)
            return step.name in passing and all(map(self.is_fixed, others))

        squared = self.flow.after(self._squared_norms, guards)
        roots = self._made_by("pow rsqrt sqrt", lambda step: step.operands[0] in squared)
        return self.flow.after(roots, guards)

    def _squares_of(self, values: Collection[Value]) -> list[Value]:
        return self._made_by(
            "integer_pow mul pow square",
            lambda step: _is_square(step) and step.operands[0] in values,
        )

    def _products_of(self, values: set[Value]) -> list[Value]:
        return self._made_by(
            "dot_general mul", lambda step: values.issuperset(step.operands) and not is_layer(step)
        )

    def _made_by(self, primitives: str, test: Callable[[Step], Any] | None = None) -> list[Value]:
        return _results(filter(test, self.flow.named(names(primitives))))

    def _taken_by(self, primitives: str, test: Callable[[Step], Any] | None = None) -> list[Value]:
        return [
            x for step in filter(test, self.flow.named(names(primitives))) for x in step.operands
        ]


def _results(steps: Iterable[Step]) -> list[Value]:
    return [x for step in steps for x in step.results]


def _is_square(step: Step) -> bool:
    if step.name == "pow":
        return step.operands[1].fill == 2
    return step.operands[0] is step.operands[-1] and step.params.get("y", 2) == 2


def _is_divisor(step: Step, operand: Value) -> bool:
    return step.name == "div" and operand is step.operands[1]


def _is_scaling(step: Step, operand: Value, _: Value) -> bool:
    """Whether the result is the operand, moved or multiplied by one number."""
    if step.name in _PRODUCTS:
        others = [x.size for x in step.operands if x is not operand]
        return others == [1] and not _is_divisor(step, operand)
    return operand.is_float and (step.name in _MOVES or step.name == "neg")


def _is_linear(step: Step, operand: Value, result: Value) -> bool:
    is_term = step.name in _ADDITIONS or (step.name == "select_n" and operand.is_float)
    return is_term or _is_scaling(step, operand, result)
