"""Rewrites a program so that each step gets its operands in the dtype that it runs in."""

import dataclasses
from collections.abc import Collection

import numpy as np

from ampgrad._autocast.biases import add_bias
from ampgrad._autocast.matmuls import bind_with_fp32_result
from ampgrad._autocast.narrowing import Narrowing
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import Program, Step, Value, cast


def with_casts(
    program: Program,
    narrow: Narrowing,
    inputs: Collection[Value],
    products: dict[Step, Value],
    dtype: np.dtype,
) -> Program:
    """Each value is cast once, where it is first needed. Outputs may be left in 16 bits.

    `products` has the 16-bit operand of each bias add.
    """
    steps: list[Step] = []
    # The 16-bit twin of each value that has one, and the values that so far have nothing else.
    twins = {value: Value(value.aval, dtype) for value in inputs}
    only_narrow = set(inputs)

    def narrowed(value: Value, user: Step) -> Value:
        if value.dtype == dtype:
            return value
        if value.literal is not None:
            return Value(value.aval, dtype, np.asarray(value.literal).astype(dtype), value.fill)
        if value not in twins:
            twins[value] = Value(value.aval, dtype, fill=value.fill)
            steps.append(cast(value, twins[value], user))
        return twins[value]

    def widen(value: Value, user: Step) -> None:
        if value in only_narrow:
            only_narrow.remove(value)
            steps.append(cast(twins[value], value, user))

    for step in program.steps:
        if step in narrow.steps:
            operands = [
                narrowed(operand, step) if _is_lowered(step, index) else operand
                for index, operand in enumerate(step.operands)
            ]
            for result in step.results:
                if result in narrow.values:
                    twins[result] = Value(result.aval, dtype)
                    only_narrow.add(result)
            results = [twins.get(result, result) for result in step.results]
            # With fp32 here, the backward matmuls would get an fp32 operand.
            changed = {"preferred_element_type": dtype} if step.name in MATMULS else {}
            if step in narrow.unrounded:
                step.rule = bind_with_fp32_result
            params = step.params | changed
            step = dataclasses.replace(step, params=params, operands=operands, results=results)
        elif step in products:
            for operand in step.operands:
                if operand is not products[step]:
                    widen(operand, step)
            step.operands = [twins.get(x, x) if x is products[step] else x for x in step.operands]
            step.rule = add_bias
        elif step.name == "remat2" and step.rule:
            # A checkpoint saves its operands, so the narrower the better.
            step.operands = [twins[x] if x in only_narrow else x for x in step.operands]
        else:
            for operand in step.operands:
                widen(operand, step)
        steps.append(step)

    outputs = [twins[value] if value in only_narrow else value for value in program.outputs]
    new_inputs = [twins[value] if value in inputs else value for value in program.inputs]
    return Program(new_inputs, program.constants, steps, outputs)


def _is_lowered(step: Step, index: int) -> bool:
    """A matmul may mix its two operands' dtypes; a third holds group sizes."""
    return index < 2 if step.name in MATMULS else step.operands[index].is_fp32
