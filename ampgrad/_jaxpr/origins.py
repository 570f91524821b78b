"""Which of some marked values each step depends on, at any depth."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ampgrad._base.versions import opened
from ampgrad._jaxpr.steps import Program, Step, Value, flattened

Origins: TypeAlias = frozenset[Any]
# From a step, the origins of its operands and whether it lies in a body, those of its results.
Passes: TypeAlias = Callable[[Step, list[Origins], bool], Origins]

NONE: Origins = frozenset()


def trace_origins(
    program: Program, found: dict[Value, Origins], passes: Passes, is_nested: bool = False
) -> Iterator[tuple[Step, list[Origins]]]:
    """Each step that has no body, with its operands' origins. A loop is followed for one trip."""
    for step in program.steps:
        given, bodies = [found.get(x, NONE) for x in step.operands], _bodies(step)
        if not bodies:
            yield step, given
            found.update(dict.fromkeys(step.results, passes(step, given, is_nested)))
        for body in bodies:
            inside = dict(_from_the_end(body.inputs, given))
            yield from trace_origins(body, inside, passes, is_nested=True)
            for result, output in _from_the_end(step.results, body.outputs):
                found[result] = found.get(result, NONE) | inside.get(output, NONE)


def _bodies(step: Step) -> list[Program]:
    names = "jaxpr", "call_jaxpr", "body_jaxpr"
    bodies = *step.params.get("branches", ()), *map(step.params.get, names)
    is_kernel = step.name == "pallas_call"  # Its body works on refs.
    return [] if is_kernel else [flattened(x) for x in bodies if hasattr(opened(x)[0], "eqns")]


def _from_the_end(first: Sequence[Any], second: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """A branch's index and a loop's condition come first, and are not passed to the body."""
    return zip(reversed(first), reversed(second), strict=False)
