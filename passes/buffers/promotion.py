"""Rewrites the ops on buffers as ops on tensors, by following what each buffer holds.

linalg.fill ins(%c) outs(%a)        %a1 = linalg.fill ins(%c) outs(%a0)
%x = memref.load %a[%i]             %x = tensor.extract %a1[%i]
"""

from collections.abc import Sequence

from xdsl.dialects import affine, arith, tensor
from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import Rewriter

from mesh_dialect.diagnostics import errors_at
from mesh_dialect.dialects.linalg.structured import indexing_maps, inputs_and_outputs, projection
from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import as_tensor_type, is_tensor
from mesh_dialect.passes.buffers import escapes
from mesh_dialect.passes.buffers.control_flow import pass_contents_through
from mesh_dialect.passes.buffers.handles import (
    Buffer,
    Either,
    Handle,
    View,
    annotation_like,
    are_same,
    buffers_of,
    is_placed,
    may_overlap,
    whole,
)
from mesh_dialect.passes.buffers.promotion_state import Promotion, rebuilt

_OVERLAP = "it writes to a buffer that may overlap another of its operands; copy that one first"


def _visits_each_element_once(op: Operation, first: int, second: int) -> bool:
    """Whether each point of `op` reads from one operand just the element that it writes."""
    if op.name == "linalg.softmax":
        return True
    maps = indexing_maps(op)
    loops = maps[first].num_dims
    is_permutation = set(maps[first].results) >= set(projection(loops, tuple(range(loops))).results)
    return maps[first] == maps[second] and is_permutation


class Promoter(Promotion):
    def rewrite_block(self, block: Block) -> None:
        for op in ops_of(block):
            buffer = self.escapes.ops.get(op)
            is_on_buffers = buffer is not None and self.escapes.is_promoted(buffer)
            with errors_at(op, f"cannot partition or run this {op.name}: "):
                if escapes.passes_contents(op) and self.memory.contents:
                    pass_contents_through(self, op, self.rewrite_block)
                elif is_on_buffers and op.name != "scf.yield":
                    self._replace(op)
                elif op.name in ("bufferization.alloc_tensor", escapes.MATERIALIZE):
                    self._forward(op)
                else:
                    self._rewrite_regions(op)

    def _rewrite_regions(self, op: Operation, hidden: Sequence[Buffer] = ()) -> None:
        """They write to no buffer, and must not read those that are `hidden`."""
        if not op.regions:
            return
        outer = self.memory.contents
        self.memory.contents = {b: value for b, value in outer.items() if b not in hidden}
        for region in op.regions:
            for block in region.blocks:
                self.rewrite_block(block)
        self.memory.contents = outer

    def _forward(self, op: Operation) -> None:
        """On tensors, these ops only say where a value is to be stored."""
        if not op.results:
            return
        if op.name == escapes.MATERIALIZE:
            Rewriter.replace_op(op, [], [op.operands[0]])
            return
        sizes, copies, _ = ints(op, "operandSegmentSizes")
        if copies:
            Rewriter.replace_op(op, [], [op.operands[sizes]])
        else:
            empty = tensor.EmptyOp(op.operands[:sizes], op.results[0].type)
            empty.location = op.location
            Rewriter.replace_op(op, empty)

    def _replace(self, op: Operation) -> None:
        if op.name in escapes.COMPUTING:
            self._compute(op)
        else:
            self.start_at(op)
            result = self._emit(op)
            if isinstance(result, SSAValue):
                op.results[0].replace_all_uses_with(result)
            elif result is not None:
                self.handles[op.results[0]] = result
        self.insert_before(op)
        self.old_ops.append(op)

    def _emit(self, op: Operation) -> SSAValue | Handle | None:
        """What the op's result becomes."""
        memory = self.memory
        handles = [self.handles[value] for value in op.operands if value in self.handles]
        if isinstance(op, ShardOp) and is_placed(View(handles[0], op)):
            annotated = self.build.value(annotation_like(op, self.read(op.src), for_users=False))
            memory.write(whole(handles[0]), annotated)
        if op.name in escapes.VIEWS:
            return View(handles[0], op)
        match op.name.partition(".")[2]:
            case "alloc" | "alloca":
                sizes = op.operands[: ints(op, "operandSegmentSizes")[0]]
                empty = tensor.EmptyOp(sizes, as_tensor_type(op.results[0].type))
                return memory.allocate(self.build.value(empty))
            case "get_global":
                found = escapes.constant_global(op)
                assert found is not None
                constant = arith.ConstantOp.create(
                    result_types=[as_tensor_type(op.results[0].type)],
                    properties={"value": found.properties["initial_value"]},
                )
                return memory.allocate(self.build.value(constant))
            case "clone" | "to_buffer" | "to_memref":
                return memory.allocate(self._read_as(op.operands[0], op.results[0]))
            case "to_tensor":
                return self._read_as(op.operands[0], op.results[0])
            case "select":
                return Either(op.operands[0], *handles)
            case "dim":
                return self.build.value(tensor.DimOp(self.read(op.operands[0]), op.operands[1]))
            case "load":
                return self.build.element(self.read(op.operands[0]), self._indices(op, 1))
            case "store":
                scalar, buffer = op.operands[:2]
                stored = tensor.InsertOp(scalar, self.read(buffer), self._indices(op, 2))
                memory.write(handles[0], self.build.value(stored))
            case "copy" | "materialize_in_destination":
                if len(handles) == 2 and not are_same(*handles) and may_overlap(*handles):
                    raise ValueError(_OVERLAP)
                memory.write(handles[-1], self.read(op.operands[0]))
        return None

    def _read_as(self, value: SSAValue, result: SSAValue) -> SSAValue:
        return self.build.cast(self.read(value), as_tensor_type(result.type))

    def _indices(self, op: Operation, first: int) -> Sequence[SSAValue]:
        operands = op.operands[first:]
        if not isinstance(op, affine.LoadOp | affine.StoreOp):
            return operands
        map_ = op.map.data
        parts = (AffineMap(map_.num_dims, map_.num_symbols, (index,)) for index in map_.results)
        return [self.build.value(affine.ApplyOp(operands, AffineMapAttr(part))) for part in parts]

    def _compute(self, op: Operation) -> None:
        inputs, outputs = inputs_and_outputs(op)
        if any(map(is_tensor, outputs)):
            raise ValueError("it mixes tensors and buffers")
        for place, output in enumerate(outputs, len(inputs)):
            for other, operand in enumerate(op.operands[:place]):
                written = self.handles[output]
                handle = self.handles.get(operand)
                if handle is not None and may_overlap(written, handle):
                    is_in_place = other < len(inputs) and are_same(written, handle)
                    if not is_in_place or not _visits_each_element_once(op, other, place):
                        raise ValueError(_OVERLAP)
        self._rewrite_regions(op, [b for v in outputs for b in buffers_of(self.handles[v])])
        self.start_at(op)
        types = [as_tensor_type(output.type) for output in outputs]
        new = self.build.add(rebuilt(op, [*map(self.read, op.operands)], types))
        for output, result in zip(outputs, new.results, strict=True):
            self.memory.write(self.handles[output], result)
