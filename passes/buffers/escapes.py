"""Which buffers can be read as tensors: those of which we see every alias and every access."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    UnitAttr,
    UnrankedMemRefType,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.traits import SymbolTable
from xdsl.utils.disjoint_set import DisjointSet

from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import is_buffer

COMPUTING = (*STRUCTURED_OPS, "linalg.softmax")
VIEWS = (
    "memref.assume_alignment",
    "memref.cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.subview",
    "mesh.shard",
)
_CONTROL_FLOW = ("scf.execute_region", "scf.for", "scf.if", "scf.index_switch", "scf.while")
MATERIALIZE = "bufferization.materialize_in_destination"
_WRITING = (*COMPUTING, MATERIALIZE, "affine.store", "memref.copy", "memref.store")
_NOT_WRITING = (
    *VIEWS,
    "affine.load",
    "arith.select",
    *(f"bufferization.{name}" for name in ("clone", "to_buffer", "to_memref", "to_tensor")),
    *(f"memref.{name}" for name in ("alloc", "alloca", "dim", "load")),
)


def constant_global(op: Operation) -> Operation | None:
    """What a `memref.get_global` names, if its contents are known and never change."""
    found = SymbolTable.lookup_symbol(op, op.properties["name"])  # pyright: ignore
    if found is None or "constant" not in found.properties:
        return None
    return None if isinstance(found.properties.get("initial_value"), UnitAttr | None) else found


def rotation_of(loop: Operation) -> dict[int, int] | None:
    """For each buffer that an `scf.for` carries, the one that takes its place in the next trip.

    None unless the loop only passes its buffers round.
    """
    carried = loop.regions[0].block.args[1:]
    rotation = {}
    for place, value in enumerate(map(unannotated, terminator_of(loop.regions[0]).operands)):
        if is_buffer(value):
            if not isinstance(value, BlockArgument) or value not in carried:
                return None
            rotation[place] = value.index - 1
    return rotation if set(rotation.values()) == rotation.keys() else None


def _is_memref(value: SSAValue) -> bool:
    return isinstance(value.type, MemRefType | UnrankedMemRefType)


def _is_plain(value: SSAValue) -> bool:
    """Whether each of its elements has an address of its own."""
    if not isinstance(value.type, MemRefType):
        return False
    layout = value.type.layout
    if isinstance(layout, StridedLayoutAttr):
        return 0 not in layout.get_strides()
    return isinstance(layout, NoneAttr)


def passes_contents(op: Operation) -> bool:
    """Whether `op` is a loop or a branch through which the contents of buffers can be passed."""
    return op.name in _CONTROL_FLOW and all(len(region.blocks) <= 1 for region in op.regions)


def _is_in_control_flow_only(op: Operation) -> bool:
    parent = op.parent_op()
    if parent is None or isinstance(parent, FuncOp):
        return len(parent.body.blocks) == 1 if parent else False
    return passes_contents(parent) and _is_in_control_flow_only(parent)


def _is_understood(op: Operation, may_change_signature: bool) -> bool:
    parent = op.parent_op()
    if isinstance(op, FuncOp) or op.name == "func.return":
        return may_change_signature
    if op.name == "memref.get_global":
        return constant_global(op) is not None
    if op.name == "memref.dealloc":
        return not isinstance(op.operands[0], BlockArgument)  # The caller counts on that.
    if op.name == "scf.for":
        return rotation_of(op) is not None and _is_in_control_flow_only(op)
    if op.name == "scf.yield":
        return parent is not None and parent.name == "scf.for"
    if op.name in _WRITING:
        return _is_in_control_flow_only(op)
    return op.name in _NOT_WRITING


class Escapes:
    """Buffers that meet in an op form a group, which becomes tensors whole or not at all."""

    def __init__(self, function: FuncOp, may_change_signature: bool) -> None:
        self._groups = DisjointSet[SSAValue]()
        self._known: set[SSAValue] = set()
        self.ops: dict[Operation, SSAValue] = {}
        """Each op that touches a buffer, with one of those."""
        obstacles: list[tuple[SSAValue, Operation]] = []
        for op in all_ops(function):
            inner = (v for region in op.regions for block in region.blocks for v in block.args)
            buffers = list(filter(_is_memref, (*op.operands, *op.results, *inner)))
            if not buffers:
                continue
            is_understood = _is_understood(op, may_change_signature)
            obstacles += ((v, op) for v in buffers if not is_understood or not _is_plain(v))
            is_boundary = op is function or op.name == "func.return"
            self._add(buffers, as_one_group=not is_boundary)
            if not is_boundary:
                self.ops[op] = buffers[0]
        self._obstacles = {self._groups.find(value): op for value, op in reversed(obstacles)}

    def _add(self, buffers: Sequence[SSAValue], as_one_group: bool) -> None:
        for value in buffers:
            if value not in self._known:
                self._known.add(value)
                self._groups.add(value)
            if as_one_group:
                self._groups.union(buffers[0], value)

    def obstacle(self, buffer: SSAValue) -> Operation | None:
        """The first op through which the group of `buffer` may get an alias that we do not see."""
        return self._obstacles.get(self._groups.find(buffer))

    def is_promoted(self, value: SSAValue) -> bool:
        return value in self._known and self.obstacle(value) is None
