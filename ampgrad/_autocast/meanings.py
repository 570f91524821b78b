"""What a program's values are, going by how each is made and what becomes of it."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._autocast import flops
from ampgrad._autocast.matmuls import is_layer
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.flow import Flow, pass_through
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.primitives import (
    DOTS,
    DRAWS,
    LINEAR_COLLECTIVES,
    MATMULS,
    MOVEMENT,
    SELECTION,
    parse_names,
)

_MOVES = MOVEMENT | LINEAR_COLLECTIVES | parse_names("name pvary reshard sharding_constraint tile")
_VIEWS = _MOVES - parse_names("concatenate dynamic_update_slice gather pad")
_ADDITIONS = parse_names("add add_any sub")
_PRODUCTS = parse_names("mul div")
_SUMS = parse_names("cumsum reduce_sum")
_TAKE_INDICES = parse_names("dynamic_slice dynamic_update_slice gather scatter scatter-add")
_GIVE_INDICES = parse_names("argmax argmin sort top_k")
# A larger constant is taken for a weight, without being read.
_LARGEST_TABLE = 2**20


class Meanings:
    """Sets of a program's values, each with one meaning, such as logits or squared norms.

    `arguments` are the caller's arrays. Their contents decide nothing, just as under `jit`.
    """

    def __init__(self, flow: Flow, arguments: Sequence[Any]) -> None:
        self.flow, self.arguments = flow, arguments

    def find_source(self, value: Value) -> Value:
        """Returns the value of which `value` is a view or a scalar multiple, or else itself."""
        while len(makers := self.flow.makers[value]) == 1:
            (op,) = makers
            arrays = [x for x in op.operands if x.size > 1]
            if op.name in _VIEWS:
                value = op.operands[0]
            elif op.name in _PRODUCTS and len(arrays) == 1:
                (value,) = arrays
            else:
                break
        return value

    def is_given(self, value: Value) -> bool:
        """Whether `value` is an input or a constant, or a view or a multiple of one."""
        return not self.flow.makers[self.find_source(value)]

    def is_weight(self, value: Value) -> bool:
        """Whether no layer has made `value`, or it is a given matrix plus an adapter's product."""
        if value not in self.activations:
            return True
        for op in self.flow.makers[self.find_source(value)]:
            terms = [*map(self.find_source, op.operands)] if op.name == "add" else []
            for base, change in itertools.permutations(terms, 2):
                factors = [x for maker in self.flow.makers[change] for x in maker.operands]
                if base.size == change.size > sum(x.size for x in factors):
                    return all(map(self.is_given, (base, *factors)))
        return False

    def is_gram(self, matmul: Op) -> bool:
        """Whether a matmul multiplies an array with itself."""
        return self.find_source(matmul.operands[0]) is self.find_source(matmul.operands[1])

    def is_fixed(self, value: Value) -> bool:
        """Whether `value` is made only of comparisons, positions and tables, as a one-hot is."""
        return value not in self._data

    def is_identity(self, value: Value) -> bool:
        """Whether `value` is an identity matrix, or a multiple of one."""
        origin = self.find_source(value)
        if len(origin.shape) != 2 or not self.is_fixed(origin):
            return False
        if origin in self._tables:
            return np.array_equal(self._tables[origin], np.eye(*origin.shape))
        return any(
            op.name == "eq"
            and all(x in self._positions and x.shape == origin.shape for x in op.operands)
            for op in self.flow.makers[origin]
        )

    def is_filled(self, value: Value) -> bool:
        """Whether `value` is known to hold one number throughout."""
        return value.fill is not None or np.unique(self._tables.get(value, ())).size == 1

    @functools.cached_property
    def matmuls(self) -> list[Op]:
        """The matmuls with the shape of a layer's, and cuDNN and Pallas kernels."""
        return [
            op
            for op in self.flow.ops
            if is_layer(op)
            or (op.name not in MATMULS and flops.is_matmul(op.name))
            or op.name == "pallas_call"
        ]

    @functools.cached_property
    def weight_side(self) -> int:
        """The side on which most layers have their weight: 1 in Flax, and 0 in Equinox."""
        pairs = (op.operands for op in self.flow.find_ops(DOTS))
        return int(sum((x in self.activations) - (w in self.activations) for x, w in pairs) >= 0)

    # How a value is made.

    @functools.cached_property
    def activations(self) -> set[Value]:
        """The values that depend on one of `matmuls`."""
        return self.flow.follow_forward(_list_results(self.matmuls), lambda *_: True)

    @functools.cached_property
    def from_experts(self) -> set[Value]:
        """The results of a batch of matmuls, as a mixture of experts makes them."""
        batched = self._find_results("dot_general", lambda op: op.params["dimension_numbers"][1][0])
        sources = *batched, *self._find_results("ragged_dot_general")
        return self.flow.follow_forward(sources, pass_through(_MOVES | parse_names("add")))

    @functools.cached_property
    def exponentials(self) -> set[Value]:
        """The results of `exp`, also scaled or masked, such as probabilities."""
        passing = _MOVES | _PRODUCTS | parse_names("select_n")
        return self.flow.follow_forward(self._find_results("exp exp2"), pass_through(passing))

    @functools.cached_property
    def probabilities(self) -> set[Value]:
        """The `exponentials` that are not spread over a larger array, as a gate is."""
        return self.flow.follow_forward(
            self._find_results("exp exp2"),
            lambda op, x, result: result in self.exponentials and _keeps_size(op, x, result),
        )

    @functools.cached_property
    def gated(self) -> set[Value]:
        """The elementwise products of what layers have just made, as in SwiGLU and GELU."""
        made = self.flow.follow_forward(_list_results(self.matmuls), _keeps_size)
        products = self._find_results("mul", lambda op: made.issuperset(op.operands))
        return self.flow.follow_forward(
            products, lambda op, *values: op.name not in _ADDITIONS and _keeps_size(op, *values)
        )

    @functools.cached_property
    def loss_terms(self) -> set[Value]:
        """The log-probabilities and the errors, which losses add up."""
        softplus = self.flow.follow_forward(self._find_results("log1p"), _is_linear)
        differences = self.flow.follow_forward(self._find_results("sub"), pass_through(_MOVES))

        def is_log_sigmoid(op: Op) -> bool:
            """Whether an op negates or subtracts a softplus. Softplus alone is an activation."""
            is_whole = all(x.size == op.results[0].size for x in op.operands)
            return is_whole and not softplus.isdisjoint(op.operands)

        def passes(op: Op, operand: Value, result: Value) -> bool:
            if op.name in MATMULS:
                return any(map(self.is_fixed, op.operands[:2]))
            if op.name in _PRODUCTS:  # Not as a factor or a divisor, as a norm's variance is.
                return operand.size == result.size and not _is_divisor(op, operand)
            return result.is_float and op.name in passing

        passing = _MOVES | _ADDITIONS | _SUMS | SELECTION
        sources = (
            *self._find_results("log"),
            *self._find_results("neg sub", is_log_sigmoid),
            *self._find_results("abs", lambda op: op.operands[0] in differences),
            *self._find_squares(differences),
        )
        return self.flow.follow_forward((x for x in sources if not self.is_fixed(x)), passes)

    @functools.cached_property
    def normalized(self) -> set[Value]:
        """The values that were divided by a norm."""
        norms = self._norms
        scaled = self._find_results("mul div", lambda op: len(norms.intersection(op.operands)) == 1)
        return self.flow.follow_forward(scaled, _is_scaling)

    # What becomes of a value.

    @functools.cached_property
    def logits(self) -> set[Value]:
        """The values that lead linearly to an `exp` or a maximum, as in a softmax."""
        return self.flow.follow_back(self._find_operands("exp exp2 reduce_max"), _is_linear)

    @functools.cached_property
    def scores(self) -> set[Value]:
        """The values that are ranked or enter a softmax, as a router's do. No residual is one."""

        def is_summed(op: Op) -> bool:
            return any(x.name == "reduce_sum" for x in self.flow.users[op.results[0]])

        def passes(op: Op, operand: Value, result: Value) -> bool:
            is_residual = op.name == "add" and self.activations.issuperset(op.operands)
            return not is_residual and _keeps_size(op, operand, result)

        ranked = self._find_operands("approx_top_k argmax sort top_k")
        return self.flow.follow_back([*ranked, *self._find_operands("exp", is_summed)], passes)

    @functools.cached_property
    def angles(self) -> set[Value]:
        """The values that lead linearly to a sine or a cosine."""
        return self.flow.follow_back(self._find_operands("cos sin"), _is_linear)

    @functools.cached_property
    def under_logarithms(self) -> set[Value]:
        """The values that reach a logarithm through products and sums."""
        passing = _MOVES | _PRODUCTS | _SUMS | SELECTION | parse_names("add")
        return self.flow.follow_back(self._find_operands("log log2"), pass_through(passing))

    @functools.cached_property
    def subtracted(self) -> set[Value]:
        """The values that lead linearly to a subtraction."""
        return self.flow.follow_back(self._find_operands("sub"), _is_linear)

    @functools.cached_property
    def with_diagonals(self) -> set[Value]:
        """The values whose diagonal or trace is taken."""
        masked = self._find_operands(
            "mul select_n", lambda x: any(map(self.is_identity, x.operands))
        )
        return self.flow.follow_back(masked, _is_scaling)

    @functools.cached_property
    def paired(self) -> set[Value]:
        """The square arrays whose labels are the rows' indices, as in a contrastive loss."""
        picked = self._find_operands("gather", lambda op: self.is_fixed(op.operands[1]))
        found = self.flow.follow_back([*picked, *self.with_diagonals], _is_linear)
        return {x for x in found if len(x.shape) > 1 and x.shape[-1] == x.shape[-2]}

    @functools.cached_property
    def factorized(self) -> set[Value]:
        """The matrices that are factorized, which multiplies errors by their condition number."""
        return self.flow.follow_back(self._find_operands("cholesky eig eigh lu qr svd"), _is_linear)

    @functools.cached_property
    def in_distances(self) -> set[Value]:
        """The terms of a small difference of large numbers, as ab is in a² + b² - 2ab."""
        means = self.flow.follow_forward(self._find_results("reduce_sum"), _is_scaling)
        moments = (
            *self._squared_norms,
            *self._find_squares(means | self._norms),
            *self._find_products(means),
            *self.with_diagonals.intersection(self._find_results("dot_general", self.is_gram)),
        )
        large = self.flow.follow_forward(moments, _is_linear)
        sums = self._find_operands("add sub", lambda op: op.results[0] in large)
        return self.flow.follow_back(sums, _is_linear)

    @functools.cached_property
    def in_cosines(self) -> set[Value]:
        """The values that are divided by two norms: ab in ab / (|a| |b|), or in ab / |a| / |b|."""
        norms = self._norms
        pairs = self.flow.follow_forward(
            self._find_products(norms), pass_through(_MOVES | SELECTION | _ADDITIONS)
        )
        once = {*self._find_operands("div", lambda op: op.operands[1] in norms)}
        dividends = self._find_operands(
            "div",
            lambda x: x.operands[1] in pairs or (x.operands[1] in norms and x.results[0] in once),
        )
        return self.flow.follow_back(dividends, _is_scaling)

    @functools.cached_property
    def _data(self) -> set[Value]:
        """The values that depend on the numbers in inputs, weights or random draws."""
        flow = self.flow
        given = (x for x in flow.constants if x not in self._tables)
        sources = *flow.program.inputs, *given, *_list_results(flow.find_ops(DRAWS | {"get"}))

        def passes(op: Op, operand: Value, result: Value) -> bool:
            if op.name in _PRODUCTS and operand.size < result.size:
                # A weight for each row leaves a one-hot what it is. A router's gate does not.
                is_weight = any(x.size == result.size for x in op.operands)
                return not is_weight or operand in self.activations
            if op.name in _TAKE_INDICES:
                return operand.is_float or operand is op.operands[0]
            return result.is_float or not (result.is_mask or op.name in _GIVE_INDICES)

        return flow.follow_forward((x for x in sources if not x.is_mask), passes)

    @functools.cached_property
    def _tables(self) -> dict[Value, np.ndarray]:
        """The constants that are no trained weights, with their contents."""
        pairs = self.flow.constants.items()
        return {x: np.asarray(jax.device_get(y)) for x, y in pairs if self._is_table(x, y)}

    def _is_table(self, value: Value, array: Any) -> bool:
        """Whether a constant is whole-numbered, sparse or symmetric, as no trained weight is.

        One of the caller's arguments never counts.
        """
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
        """The values that count along an axis, perhaps with an offset."""
        return self.flow.follow_forward(
            self._find_results("iota"), pass_through(parse_names("add"))
        )

    @functools.cached_property
    def _squared_norms(self) -> list[Value]:
        """The sums of squares."""
        squares = self.flow.follow_forward(
            self._find_results("integer_pow mul pow square", _is_square), _is_scaling
        )
        return [
            *self._find_results("reduce_sum", lambda op: op.operands[0] in squares),
            *self._find_results("dot_general", lambda op: _is_square(op) and not is_layer(op)),
        ]

    @functools.cached_property
    def _norms(self) -> set[Value]:
        """The roots of `_squared_norms` and their inverses, with or without an epsilon."""
        passing = _MOVES | SELECTION | _ADDITIONS | _PRODUCTS

        def is_guard(op: Op, operand: Value, _: Value) -> bool:
            """Whether an op combines `operand` only with fixed values, such as an epsilon."""
            others = (x for x in op.operands if x is not operand and x.size > 1)
            return op.name in passing and all(map(self.is_fixed, others))

        squared = self.flow.follow_forward(self._squared_norms, is_guard)
        roots = self._find_results("pow rsqrt sqrt", lambda op: op.operands[0] in squared)
        return self.flow.follow_forward(roots, is_guard)

    def _find_squares(self, values: Collection[Value]) -> list[Value]:
        """Returns the squares of any of `values`."""
        return self._find_results(
            "integer_pow mul pow square",
            lambda op: _is_square(op) and op.operands[0] in values,
        )

    def _find_products(self, values: set[Value]) -> list[Value]:
        """Returns the elementwise, inner and outer products of two of `values`."""
        return self._find_results(
            "dot_general mul", lambda op: values.issuperset(op.operands) and not is_layer(op)
        )

    def _find_results(
        self, primitives: str, test: Callable[[Op], Any] | None = None
    ) -> list[Value]:
        """Returns the results of the ops of these `primitives` that pass `test`."""
        return _list_results(filter(test, self.flow.find_ops(parse_names(primitives))))

    def _find_operands(
        self, primitives: str, test: Callable[[Op], Any] | None = None
    ) -> list[Value]:
        """Returns the operands of the ops of these `primitives` that pass `test`."""
        return [
            x
            for op in filter(test, self.flow.find_ops(parse_names(primitives)))
            for x in op.operands
        ]


def _list_results(ops: Iterable[Op]) -> list[Value]:
    return [x for op in ops for x in op.results]


def _is_square(op: Op) -> bool:
    """Whether a product or a power is that of one operand with itself."""
    if op.name == "pow":
        return op.operands[1].fill == 2
    return op.operands[0] is op.operands[-1] and op.params.get("y", 2) == 2


def _keeps_size(op: Op, operand: Value, result: Value) -> bool:
    return op.name not in MATMULS and operand.size == result.size


def _is_divisor(op: Op, operand: Value) -> bool:
    return op.name == "div" and operand is op.operands[1]


def _is_scaling(op: Op, operand: Value, _: Value) -> bool:
    """Whether the result is the operand, moved or multiplied by one number."""
    if op.name in _PRODUCTS:
        others = [x.size for x in op.operands if x is not operand]
        return others == [1] and not _is_divisor(op, operand)
    return operand.is_float and (op.name in _MOVES or op.name == "neg")


def _is_linear(op: Op, operand: Value, result: Value) -> bool:
    """Whether the result is the operand, moved, scaled, selected or added to something."""
    is_term = op.name in _ADDITIONS or (op.name == "select_n" and operand.is_float)
    return is_term or _is_scaling(op, operand, result)
