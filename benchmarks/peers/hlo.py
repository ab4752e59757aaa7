"""Counts the collectives in the text of an HLO module that XLA compiled without fusion.

XLA's CPU back end lacks two rewrites that its others have, so `credited` grants them wherever
they might apply: a sum of all-reduces is one all-reduce, and one that is only sliced is a
reduce-scatter.
"""

import math
import re
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

from mesh_dialect.cost.links import bytes_sent

UNFUSED = {
    "xla_disable_hlo_passes": "fusion,all-reduce-combiner,cpu-all-reduce-combiner",
    "xla_backend_optimization_level": 0,
}
"""Compiler options that leave each collective and its users as instructions of their own."""

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_LAYOUT_CHANGES = ("bitcast", "copy", "reshape", "transpose")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")


class Traffic(NamedTuple):
    """Per device, with every loop trip."""

    bytes: Fraction
    credited: Fraction
    collectives: int


class _Instruction(NamedTuple):
    opcode: str
    size: int
    operands: list[str]
    attributes: str


def _size(type_: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", type_)
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def _group_size(attributes: str, devices: int) -> int:
    """Groups are written as lists, as a reshaped iota, or as axes of a mesh."""
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{(.*?)\}", groups):
        return listed[1].count(",") + 1
    if iota := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(iota[1])
    if mesh := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
        sizes = dict(re.findall(r"('\w+')=(\d+)", mesh[1]))
        axes = re.findall(r"('\w+')(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    if groups and not groups.startswith("{}"):
        raise ValueError(f"cannot read the replica groups {groups}")
    return devices


class _Module:
    def __init__(self, text: str, devices: int) -> None:
        self.devices = devices
        self.computations: dict[str, dict[str, _Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations["ENTRY" if is_entry else name] = {
                name: _Instruction(
                    self._unwrapped(opcode, rest),
                    _size(type_),
                    re.findall(r"%([\w.-]+)", uses),
                    rest,
                )
                for name, type_, opcode, uses, rest in _INSTRUCTION.findall(body)
            }

    def _unwrapped(self, opcode: str, attributes: str) -> str:
        """The back end wraps single instructions in fusions, even with fusion off."""
        if opcode == "fusion" and (callee := re.search(r"calls=%([\w.-]+)", attributes)):
            inner = [i.opcode for i in self.computations[callee[1]].values()]
            if len(work := [name for name in inner if name != "parameter"]) == 1:
                return work[0]
        return opcode

    def traffic(self, computation: str) -> Traffic:
        instructions = self.computations[computation]
        total, count = Fraction(0), 0
        saved = self._savings(instructions)
        for opcode, _, operands, attributes in instructions.values():
            if opcode in _COLLECTIVES:
                size = sum(instructions[name].size for name in operands)
                group = _group_size(attributes, self.devices)
                total, count = total + bytes_sent(opcode.replace("-", "_"), size, group), count + 1
            elif opcode.startswith(_COLLECTIVES):
                raise ValueError(f"cannot count the asynchronous {opcode}")
            elif opcode in ("while", "call", "conditional"):
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                for callee in re.findall(r"%([\w.-]+)", attributes):
                    inner = self.traffic(callee)
                    if inner.collectives and not known and opcode != "call":
                        raise ValueError(f"cannot tell how often {callee} runs")
                    trips = int(known[1]) if known else 1
                    total, count = total + trips * inner.bytes, count + trips * inner.collectives
                    saved += trips * (inner.bytes - inner.credited)
        return Traffic(total, total - saved, count)

    def _savings(self, instructions: dict[str, _Instruction]) -> Fraction:
        users: dict[str, int] = defaultdict(int)
        for instruction in instructions.values():
            for name in instruction.operands:
                users[name] += 1
        groups: dict[str, int] = {}  # For each value whose all-reduce could still be put off.
        saved = Fraction(0)
        for name, (opcode, size, operands, attributes) in instructions.items():
            pending = [groups.get(operand) if users[operand] == 1 else None for operand in operands]
            if opcode == "all-reduce" and len(operands) == 1:
                groups[name] = _group_size(attributes, self.devices)
            elif not pending or not (group := pending[0]):
                continue
            elif opcode in _LAYOUT_CHANGES:
                groups[name] = group
            elif opcode == "add" and pending[1] == group:
                groups[name] = group
                saved += bytes_sent("all_reduce", size, group)
            elif opcode == "dynamic-slice":
                whole = instructions[operands[0]].size
                pieces = math.gcd(group, round(whole / size))
                saved += bytes_sent("all_reduce", whole, group)
                saved -= bytes_sent("reduce_scatter", whole, pieces)
                saved -= bytes_sent("all_reduce", whole // pieces, group // pieces)
        return saved


def traffic_of(text: str, devices: int) -> Traffic:
    return _Module(text, devices).traffic("ENTRY")
