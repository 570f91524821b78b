"""Rewrites a program so that each op gets its operands in the dtype that it runs in."""

import dataclasses
from collections.abc import Collection

import numpy as np

from ampgrad._autocast.biases import add_bias
from ampgrad._autocast.matmuls import bind_with_fp32_result
from ampgrad._autocast.narrowing import Narrowing
from ampgrad._jaxpr.ops import Op, Program, Value, make_cast
from ampgrad._jaxpr.primitives import MATMULS


def insert_casts(
    program: Program,
    narrow: Narrowing,
    inputs: Collection[Value],
    products: dict[Op, Value],
    dtype: np.dtype,
) -> Program:
    """Returns `program` with the ops of `narrow` in 16 bits, and the casts that this takes.

    Each value is cast once, where it is first needed. `inputs` arrive in 16 bits, and outputs may
    be left so. `products` has the 16-bit operand of each bias add.
    """
    ops: list[Op] = []
    # The 16-bit twin of each value that has one, and the values that so far have nothing else.
    twins = {value: Value(value.aval, dtype) for value in inputs}
    only_narrow = set(inputs)

    def lower(value: Value, user: Op) -> Value:
        """Returns `value` in 16 bits, and casts it if that is its first such use."""
        if value.dtype == dtype:
            return value
        if value.literal is not None:
            return Value(value.aval, dtype, np.asarray(value.literal).astype(dtype), value.fill)
        if value not in twins:
            twins[value] = Value(value.aval, dtype, fill=value.fill)
            ops.append(make_cast(value, twins[value], user))
        return twins[value]

    def widen(value: Value, user: Op) -> None:
        """Casts `value` back to fp32, if so far it exists only in 16 bits."""
        if value in only_narrow:
            only_narrow.remove(value)
            ops.append(make_cast(twins[value], value, user))

    for op in program.ops:
        if op in narrow.ops:
            operands = [
                lower(operand, op) if _is_lowered(op, index) else operand
                for index, operand in enumerate(op.operands)
            ]
            for result in op.results:
                if result in narrow.values:
                    twins[result] = Value(result.aval, dtype)
                    only_narrow.add(result)
            results = [twins.get(result, result) for result in op.results]
            # With fp32 here, the backward matmuls would get an fp32 operand.
            changed = {"preferred_element_type": dtype} if op.name in MATMULS else {}
            if op in narrow.unrounded:
                op.rule = bind_with_fp32_result
            params = op.params | changed
            op = dataclasses.replace(op, params=params, operands=operands, results=results)
        elif op in products:
            for operand in op.operands:
                if operand is not products[op]:
                    widen(operand, op)
            op.operands = [twins.get(x, x) if x is products[op] else x for x in op.operands]
            op.rule = add_bias
        elif op.name == "remat2" and op.rule:
            # A checkpoint saves its operands, so the narrower the better.
            op.operands = [twins[x] if x in only_narrow else x for x in op.operands]
        else:
            for operand in op.operands:
                widen(operand, op)
        ops.append(op)

    outputs = [twins[value] if value in only_narrow else value for value in program.outputs]
    new_inputs = [twins[value] if value in inputs else value for value in program.inputs]
    return Program(new_inputs, program.constants, ops, outputs)


def _is_lowered(op: Op, index: int) -> bool:
    """Whether a 16-bit op takes the operand at `index` in 16 bits.

    A matmul takes its first two so, whatever their dtypes. A third holds the sizes of groups.
    """
    return index < 2 if op.name in MATMULS else op.operands[index].is_fp32
