"""Estimates a program's peak memory from the lifetimes of its values.

It serves only to compare two schedules of one model, so both share its errors.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence

from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop, is_barrier
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import ELEMENTWISE, MOVEMENT, REDUCTIONS, parse_names
from ampgrad._sharding import layout
from ampgrad._window.devices import count_hidden_shards, is_on_cpu
from ampgrad._window.groups import Across, InTurn, find_stacked

Bytes = Callable[[Value, bool], float]  # Of a value, and whether it is within an `InTurn`.

# Factors on a group's activations, for the copies that the compiler makes. The CPU's fuses less,
# and orders the work for its threads.
_MARGIN, _MARGIN_ON_CPU = 1.15, 3.0
_FUSED = ELEMENTWISE | MOVEMENT | parse_names("iota tile")
_READ_FUSED = _FUSED | REDUCTIONS
_VIEWS = parse_names(
    "copy name pvary reshape reshard sharding_constraint squeeze stop_gradient transpose"
)
_IN_PLACE = parse_names("dynamic_update_slice scatter scatter-add")


def estimate_peaks(
    program: Program,
    own: Sequence[Value],
    gradients: Sequence[Value],
    group: int,
    sum_bytes: int,
    held: Sequence[Value],
) -> list[float]:
    """Returns the peak bytes on one device, for each way in which an Auto mesh may shard a model.

    The inputs in `own` are a micro-batch's, `group` micro-batches run together, and the window's
    sums take `sum_bytes` for each param. The values in `held` are made first, and kept throughout.
    """
    stacked = find_stacked(program, own)
    shapes = {tuple(sorted(x.shape)) for x in gradients}
    devices = max(map(count_hidden_shards, (*program.inputs, *program.constants)))
    on_cpu = is_on_cpu((*program.inputs, *program.constants))
    margin = _MARGIN_ON_CPU if on_cpu else _MARGIN
    is_upcast = on_cpu and group > 1  # It may compute in fp32, and the plain loop gets no credit.

    def measure(weights: int, activations: int, value: Value, in_turn: bool) -> float:
        """Returns the bytes of `value`, if weights and activations have so many hidden shards."""
        if value.dtype is None:
            return 0
        itemsize = 4 if is_upcast and value.is_half else value.dtype.itemsize
        size = value.size * itemsize / math.prod(layout.count_shards(value.aval))
        if value.shape[:1] == (devices,) and tuple(sorted(value.shape[1:])) in shapes:
            return size / devices  # Each device's own sum.
        if tuple(sorted(value.shape)) in shapes or not (in_turn or value in stacked):
            return size / weights * (group if value in stacked else 1)
        return size / activations * (1 if in_turn or group == 1 else group * margin)

    peaks = []
    for shards in dict.fromkeys([(devices, devices), (devices, 1), (1, devices)]):
        size = functools.partial(measure, *shards)
        sums = sum(x.size / math.prod(layout.count_shards(x.aval)) for x in gradients) / shards[0]
        peaks.append(
            sum_bytes * sums
            + sum(size(x, False) for x in held)
            + _estimate_peak(program, size, False)
        )
    return peaks


def _estimate_peak(program: Program, size: Bytes, in_turn: bool) -> float:
    """Returns the most bytes that are alive at once in `program`, without its inputs."""
    graph = Graph(program)
    holds: dict[Value, frozenset[Value]] = collections.defaultdict(frozenset)  # Stored values.
    first: dict[Value, int] = {}
    last: dict[Value, float] = {}
    within = [0.0] * len(program.ops)
    for index, op in enumerate(program.ops):
        used = frozenset().union(*(holds[x] for x in op.operands))
        last.update(dict.fromkeys(used, index))
        for position, result in enumerate(op.results):
            if reused := _find_reused(op, position, graph):
                holds[result] = holds[reused]
            elif _is_fused(op, result, graph) and (
                len(graph.users[result]) == 1
                or sum(size(x, in_turn) for x in used) <= size(result, in_turn)
            ):
                holds[result] = used
            else:
                holds[result], first[result], last[result] = frozenset([result]), index, index
        if isinstance(op, Loop):
            within[index] = _estimate_peak(op.body, size, in_turn or isinstance(op, InTurn))
    for output in program.outputs:
        last.update(dict.fromkeys(holds[output], math.inf))

    changes = [0.0] * (len(program.ops) + 1)
    for value, start in first.items():
        changes[start] += size(value, in_turn)
        changes[int(min(last[value] + 1, len(program.ops)))] -= size(value, in_turn)
    alive, peak = 0.0, 0.0
    for change, extra in zip(changes, within, strict=False):
        alive += change
        peak = max(peak, alive + extra)
    return peak


def _find_reused(op: Op, position: int, graph: Graph) -> Value | None:
    """Returns the operand whose memory the result at `position` reuses, if there is one."""
    if is_barrier(op):
        return op.operands[position]
    if isinstance(op, Loop):
        return op.operands[op.constants + position] if position < op.carries else None
    if isinstance(op, Across) and not op.totals:  # It adds into the total that follows.
        user = graph.find_only_user(op.results[0])
        return (
            user.operands[0]
            if user and _is_total(user) and user.operands[1] is op.results[0]
            else None
        )
    is_part = op.name == "dynamic_slice" and op.rule
    return op.operands[0] if op.name in _VIEWS | _IN_PLACE or _is_total(op) or is_part else None


def _is_total(op: Op) -> bool:
    """Whether an op is one of the additions to a running total that `sums` inserted."""
    return op.name == "add" and op.rule is not None


def _is_fused(op: Op, result: Value, graph: Graph) -> bool:
    """Whether `result` is never stored, because all its users can compute it on the way."""
    if op.name not in _FUSED:
        return False
    return all(user and _can_fuse(user, graph) for user in graph.users[result])


def _can_fuse(user: Op, graph: Graph) -> bool:
    """Whether `user` can compute an elementwise operand as it reads it."""
    if user.name in _VIEWS:
        return _is_fused(user, user.results[0], graph)
    return user.name in _READ_FUSED and user.name not in _IN_PLACE
