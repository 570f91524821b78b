"""Reads a compiled program: its instructions, and what one call would cost."""

import collections
import math
import re
from typing import Any, NamedTuple

Cost = collections.Counter[str]  # "moved" and "reduced", in bytes, and "waits".

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{.*?\})?")
LAUNCH_NOTHING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("opt-barrier", "after-all", "add-dependency", "partition-id", "replica-id"),
}
_RING_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1}
COLLECTIVES = {*_RING_PASSES, "collective-permute"}


class Instruction(NamedTuple):
    results: list[int]  # The bytes of each array.
    shape: str
    opcode: str
    operands: str
    attributes: str

    @property
    def inputs(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.operands)

    @property
    def arrays(self) -> list[tuple[str, list[int]]]:
        """The dtype and the shape of each result."""
        return [(dtype, _parse_sizes(sizes)) for dtype, _, sizes, _ in _ARRAY.findall(self.shape)]

    def list_callees(self, *keys: str) -> list[str]:
        lists = re.findall(rf"(?:{'|'.join(keys)})=(%[\w.-]+|\{{.*?\}})", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


def read_peak(compiled: Any) -> int:
    """Reads the bytes that the compiler assigns. A donated argument and its result count once."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


class Program:
    """`computations` holds instructions by name, as scheduled. The entry's own name is empty."""

    def __init__(self, text: str) -> None:
        partitions = re.search(r"num_partitions=(\d+)", text)
        self.devices = int(partitions[1]) if partitions else 1
        self.computations = {
            "" if is_entry else name: {
                own: Instruction(_count_bytes(shape), shape, *rest)
                for own, shape, *rest in _INSTRUCTION.findall(body)
            }
            for is_entry, name, body in _COMPUTATION.findall(text)
        }

    def count_cost(self, *, gates_open: bool, computation: str = "") -> Cost:
        """Counts what one call costs. A kernel moves its operands and its results.

        A gate is a branch, or a loop whose length is decided on the device; an open one makes one
        trip. The host waits for each of their tests.
        """
        instructions, total = self.computations[computation], Cost()
        for op in instructions.values():
            if op.opcode == "while":
                (body,), known = op.list_callees("body"), self.count_trips(op)
                trips = int(gates_open) if known is None else known
                each = self.count_cost(gates_open=gates_open, computation=body)
                total.update({key: trips * amount for key, amount in each.items()})
                total["waits"] += trips + 1 if known is None else 0
            elif op.opcode in ("conditional", "call"):
                names = op.list_callees("computations?", "to_apply")
                costs = [self.count_cost(gates_open=gates_open, computation=name) for name in names]
                total.update((max if gates_open else min)(costs, key=lambda cost: cost["moved"]))
                total["waits"] += op.opcode == "conditional"
            elif op.opcode not in LAUNCH_NOTHING and not op.opcode.endswith("-done"):
                total["moved"] += sum(sum(instructions[name].results) for name in set(op.inputs))
                total["moved"] += _count_written(op)
                total["reduced"] += self._count_reduced(op)
        return total

    def count_sent(self, replicas: int) -> float:
        """Counts the bytes that one device sends around a ring, if each collective runs once."""
        return sum(
            count_sent_by(op, instructions, replicas)
            for instructions in self.computations.values()
            for op in instructions.values()
        )

    def measure_overlap(self) -> tuple[float, int]:
        """Measures the share of the collectives' bytes sent beside a scan, and the scans' trips.

        The text is in the order of the schedule. Collectives inside a gate are seldom run, and are
        left out.
        """
        order, total, hidden, scans = list(self.computations[""].items()), 0, 0, {}
        for index, (name, op) in enumerate(order):
            if op.opcode.removesuffix("-start") in _RING_PASSES:
                later = enumerate(order[index:], index)
                ends = [at for at, (_, x) in later if x.operands.endswith(f"%{name}")]
                span = order[index : ends[0]] if op.opcode.endswith("-start") else []
                loops = {n: self.count_trips(x) for n, x in span if x.opcode == "while"}
                beside = {n: trips for n, trips in loops.items() if trips}
                total, hidden = (
                    total + _count_written(op),
                    hidden + bool(beside) * _count_written(op),
                )
                scans |= beside
        return hidden / max(total, 1), sum(scans.values())

    def count_trips(self, loop: Instruction) -> int | None:
        """Reads a loop's length. The GPU's compiler notes it, and the TPU's leaves its bound."""
        if noted := re.search(r"known_trip_count\W+n\W+(\d+)", loop.attributes):
            return int(noted[1])
        *others, root = self.computations[loop.list_callees("condition")[0]].values()
        bounds = [op.operands for op in others if op.opcode == "constant" and op.operands.isdigit()]
        return int(bounds[0]) if "direction=LT" in root.attributes and len(bounds) == 1 else None

    def _count_reduced(self, op: Instruction) -> int:
        if op.opcode.startswith("all-reduce"):
            return _count_written(op)
        fused = (x for name in op.list_callees("calls") for x in self.computations[name].values())
        return sum(map(self._count_reduced, fused))


def read_program(compiled: Any) -> Program:
    return Program(compiled.as_text())


def count_sent_by(op: Instruction, beside: dict[str, Instruction], replicas: int) -> float:
    """Counts the bytes that one device sends for `op`, around a ring of `replicas`."""
    kind = op.opcode.removesuffix("-start")
    if kind not in COLLECTIVES:
        return 0
    size = sum(sum(beside[name].results) for name in op.inputs)
    if kind == "collective-permute":
        return size
    whole = size * replicas if kind == "all-gather" else size
    return _RING_PASSES[kind] * whole * (replicas - 1) / replicas


def _count_written(op: Instruction) -> int:
    """Counts the bytes written. The start of an asynchronous pair lists its operands too."""
    return sum(op.results) // (2 if op.opcode.endswith("-start") else 1)


def _count_bytes(shape: str) -> list[int]:
    """Counts each array's bytes. One in a TPU's on-chip memory, marked `S(n)`, has none."""
    return [
        ("S(" not in layout) * int(bits or 8) * math.prod(_parse_sizes(sizes)) // 8
        for _, bits, sizes, layout in _ARRAY.findall(shape)
    ]


def _parse_sizes(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", text)]
