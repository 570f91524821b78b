"""Estimates the time of a program that was compiled for an H100. Nothing runs.

A kernel is bound by its bytes or by its matmuls. Collectives queue on a stream of their own, and
cost time only when a kernel must wait for them. Caches, tiles and tuning are ignored.

Bytes move at 2.8 TB/s, matmuls run at 720 TFLOP/s or 1,350 in 8 bits, and collectives at 360 GB/s.
The time of attention's stand-in is fitted to the card's.
"""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

from benchmarks.common.program import (
    COLLECTIVES,
    LAUNCH_NOTHING,
    Instruction,
    Program,
    count_sent_by,
)

# In bytes a second: of the card's memory, and of what it sends within a host and between hosts.
MEMORY, NVLINK, NETWORK = 2.8e12, 360e9, 25e9
FLOPS = {1: 1350e12, 2: 720e12, 4: 360e12}  # By the bytes of an operand's element. fp32 is TF32.
KERNEL_LATENCY, COLLECTIVE_LATENCY = 3e-6, 15e-6

_RESHAPES = "bitcast", "reshape"
_SLICES = "slice", "dynamic-slice", "gather"
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # Which operand holds the new values.

Computation = dict[str, Instruction]


class Entry(NamedTuple):
    """All runs of one instruction."""

    kind: str  # "matmul", "memory", or "waiting" for a collective.
    seconds: float
    calls: int
    name: str
    op: Instruction
    sent: float = 0
    flops: float = 0
    eight_bit_flops: float = 0


@dataclasses.dataclass(frozen=True)
class Timeline:
    entries: list[Entry]

    def seconds(self, kind: str | None = None) -> float:
        return sum(entry.seconds for entry in self.entries if kind in (None, entry.kind))

    @property
    def sent(self) -> float:
        """Bytes, from each device."""
        return sum(entry.sent for entry in self.entries)

    @property
    def flops(self) -> float:
        return sum(entry.flops for entry in self.entries)

    @property
    def eight_bit_flops(self) -> float:
        return sum(entry.eight_bit_flops for entry in self.entries)


def estimate(program: Program, link: float = NVLINK, computation: str = "") -> Timeline:
    """Estimates one call. A branch takes its dearer side, and an unknown loop makes one trip."""
    beside, entries = program.computations[computation], []
    clock, link_free_at, arrivals = 0.0, 0.0, {}
    for name, op in beside.items():
        if (sent := _count_sent(program, op, beside)) is not None:
            link_free_at = max(link_free_at, clock) + COLLECTIVE_LATENCY + sent / link
            arrivals[name] = link_free_at
            new = [
                Entry("waiting", 0 if _is_async(op) else link_free_at - clock, 1, name, op, sent)
            ]
        elif op.opcode.endswith("-done"):
            wait = arrivals.get(op.inputs[0], 0) - clock
            new = [Entry("waiting", wait, 1, name, op)] if wait > 0 else []
        elif op.opcode == "while":
            trips, body = (
                program.count_trips(op),
                estimate(program, link, op.list_callees("body")[0]),
            )
            new = [_repeat(entry, 1 if trips is None else trips) for entry in body.entries]
        elif op.opcode in ("conditional", "call", "call-start", "async-start"):
            callees = op.list_callees("computations?", "to_apply", "calls")
            new = max((estimate(program, link, x) for x in callees), key=Timeline.seconds).entries
        else:
            new = [] if op.opcode in LAUNCH_NOTHING else [_estimate_kernel(program, name, beside)]
        clock += sum(entry.seconds for entry in new)
        entries += new
    return Timeline(entries)


def _repeat(entry: Entry, trips: int) -> Entry:
    totals = "seconds", "calls", "sent", "flops", "eight_bit_flops"
    return entry._replace(**{field: trips * getattr(entry, field) for field in totals})


def _is_async(op: Instruction) -> bool:
    return op.opcode.endswith("-start") and not re.search(r"is_sync\W+true", op.attributes)


def _count_sent(program: Program, op: Instruction, beside: Computation) -> float | None:
    """Counts the bytes that `op` sends: None unless it is a collective, or wraps some."""
    if op.opcode.removesuffix("-start") in COLLECTIVES:
        return count_sent_by(op, beside, _read_group_size(op) or program.devices)
    if op.opcode.endswith("-done"):
        return None
    wrapped = [program.computations[name] for name in op.list_callees("calls")]
    amounts = [_count_sent(program, x, inner) for inner in wrapped for x in inner.values()]
    amounts = [amount for amount in amounts if amount is not None]
    return sum(amounts) if amounts else None


def _read_group_size(op: Instruction) -> int | None:
    """Reads the size of a replica group. Groups are listed, `[count,size]`, or a mesh's axes."""
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", op.attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        named = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2])
        return math.prod(int(part or sizes[name]) for name, part in named)
    if found := re.search(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d+)\])", op.attributes):
        return len(found[1].split(",")) if found[1] else int(found[2])
    return None


def _estimate_kernel(program: Program, name: str, beside: Computation) -> Entry:
    op = beside[name]
    if op.opcode.startswith("fusion"):
        fused = program.computations[op.list_callees("calls")[0]]
        moved = _count_read(fused) + _count_written(next(reversed(fused.values())), fused)
        matmuls = [_count_arithmetic(x, fused) for x in fused.values()]
    else:
        # A library call's second result is its workspace.
        read = sum(sum(beside[x].results) for x in set(op.inputs))
        written = sum(op.results[:1])
        moved = written + (written if op.opcode in _SLICES else read)
        matmuls = [_count_arithmetic(op, beside)]
    flops, narrow, computing = map(sum, zip(*matmuls, strict=True))
    seconds = KERNEL_LATENCY + max(moved / MEMORY, computing)
    return Entry("matmul" if flops else "memory", seconds, 1, name, op, 0, flops, narrow)


def _count_arithmetic(op: Instruction, beside: Computation) -> tuple[float, float, float]:
    """Counts the FLOPs of a matmul or convolution, those in 8 bits, and their seconds."""
    if op.opcode == "dot" or 'custom_call_target="__cublas' in op.attributes:
        (axes,) = re.findall(r"lhs_contracting_dim\w+\W+?[\[{](.*?)[\]}]", op.attributes)
        sizes = _get_sizes(beside[op.inputs[0]])
        depth = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes))
        flops = 2 * depth * math.prod(_get_sizes(op))
    elif 'custom_call_target="__cudnn$conv' in op.attributes:
        flops = _count_convolution_flops(op, beside)
    else:
        return 0, 0, 0
    operand = beside[op.inputs[0]]
    element = operand.results[0] // max(math.prod(_get_sizes(operand)), 1)
    return flops, flops * (element == 1), flops / FLOPS.get(element, FLOPS[4])


def _count_convolution_flops(op: Instruction, beside: Computation) -> float:
    """Counts by the forward pass, whose cost and labels both backward passes keep."""
    first, second = (beside[name] for name in op.inputs[:2])
    kernel, output = second, op
    if "convBackwardInput" in op.attributes:
        output = first
    elif "convBackwardFilter" in op.attributes:
        kernel, output = op, second
    (labels,) = re.findall(r"dim_labels=\w+?_(\w+)->", op.attributes)
    depth = math.prod(_get_sizes(kernel)) / _get_sizes(kernel)[labels.index("o")]
    return 2 * depth * math.prod(_get_sizes(output))


def _count_read(fused: Computation) -> int:
    """Counts the bytes that a fusion reads: only its slices, and nothing updated in place."""
    source, taken = {}, collections.Counter[str]()
    for name, op in fused.items():
        if op.opcode == "parameter":
            source[name] = name
        elif op.opcode in _RESHAPES and op.inputs[0] in source:
            source[name] = source[op.inputs[0]]
        else:
            for position, operand in enumerate(op.inputs):
                if operand in source:
                    part = _count_part_read(op, fused) if position == 0 else None
                    taken[source[operand]] += sum(fused[operand].results) if part is None else part
    return sum(min(amount, sum(fused[name].results)) for name, amount in taken.items())


def _count_part_read(op: Instruction, fused: Computation) -> int | None:
    """Counts the bytes read of the first operand, if that is not all of it."""
    if op.opcode in _UPDATES:
        return _count_written(op, fused) if op.opcode == "scatter" else 0
    return sum(op.results) if op.opcode in _SLICES else None


def _count_written(op: Instruction, fused: Computation) -> int:
    if op.opcode in ("tuple", *_RESHAPES):
        return sum(_count_written(fused[name], fused) for name in op.inputs)
    return sum((fused[op.inputs[_UPDATES[op.opcode]]] if op.opcode in _UPDATES else op).results)


def _get_sizes(op: Instruction) -> list[int]:
    """Gets the shape of the first result."""
    return op.arrays[0][1]
