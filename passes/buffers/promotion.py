"""Rewrites the ops on buffers as ops on tensors, by following what each buffer holds.

linalg.fill ins(%c) outs(%a)        %a1 = linalg.fill ins(%c) outs(%a0)
%x = memref.load %a[%i]             %x = tensor.extract %a1[%i]
"""

from collections.abc import Sequence

from xdsl.dialects import affine, arith, scf, tensor
from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.diagnostics import errors_at
from mesh_dialect.dialects.linalg.structured import indexing_maps, inputs_and_outputs, projection
from mesh_dialect.dialects.properties import constant_number, ints
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import as_tensor_type, is_tensor
from mesh_dialect.passes.buffers import escapes
from mesh_dialect.passes.buffers.handles import (
    Buffer,
    Either,
    Handle,
    Memory,
    View,
    annotation_like,
    are_same,
    buffers_of,
    is_placed,
    may_overlap,
    whole,
)
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder

_OVERLAP = "it writes to a buffer that may overlap another of its operands; copy that one first"


def _visits_each_element_once(op: Operation, first: int, second: int) -> bool:
    """Whether each point of `op` reads from one operand just the element that it writes."""
    if op.name == "linalg.softmax":
        return True
    maps = indexing_maps(op)
    loops = maps[first].num_dims
    is_permutation = set(maps[first].results) >= set(projection(loops, tuple(range(loops))).results)
    return maps[first] == maps[second] and is_permutation


class Promoter:
    def __init__(self, found: escapes.Escapes) -> None:
        self._escapes = found
        self.memory = Memory(TensorBuilder(Block()))
        self.handles: dict[SSAValue, Handle] = {}
        self._old_ops: list[Operation] = []
        self._old_arguments: list[BlockArgument] = []

    @property
    def build(self) -> TensorBuilder:
        return self.memory.build

    def start_at(self, op: Operation) -> None:
        self.memory.build = TensorBuilder(Block())
        self.build.location = op.location

    def insert_before(self, op: Operation) -> None:
        """Places what was built since `start_at`."""
        Rewriter.inline_block(self.build.block, InsertPoint.before(op))

    def read(self, value: SSAValue) -> SSAValue:
        if value not in self.handles:
            return value
        return self.build.cast(self.memory.read(self.handles[value]), as_tensor_type(value.type))

    def replace_argument(self, old: BlockArgument) -> BlockArgument:
        """By a tensor, which stands before it until `finish`."""
        new = old.block.insert_arg(as_tensor_type(old.type), old.index)
        new.name_hint = old.name_hint
        new.location = old.location
        self.handles[old] = self.memory.allocate(new)
        self._old_arguments.append(old)
        return new

    def finish(self) -> None:
        for op in reversed(self._old_ops):
            Rewriter.erase_op(op)
        for argument in self._old_arguments:
            argument.block.erase_arg(argument)

    def rewrite_block(self, block: Block) -> None:
        for op in ops_of(block):
            buffer = self._escapes.ops.get(op)
            is_on_buffers = buffer is not None and self._escapes.is_promoted(buffer)
            with errors_at(op, f"cannot partition or run this {op.name}: "):
                if op.name in escapes.CONTROL_FLOW and self.memory.contents:
                    self._control_flow(op)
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
        self._old_ops.append(op)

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
                pair = self.handles[output], self.handles.get(operand)
                if pair[1] is not None and may_overlap(pair[0], pair[1]):
                    is_in_place = other < len(inputs) and are_same(pair[0], pair[1])
                    if not is_in_place or not _visits_each_element_once(op, other, place):
                        raise ValueError(_OVERLAP)
        self._rewrite_regions(op, [b for v in outputs for b in buffers_of(self.handles[v])])
        self.start_at(op)
        types = [as_tensor_type(output.type) for output in outputs]
        new = self.build.add(_rebuilt(op, [*map(self.read, op.operands)], types))
        for output, result in zip(outputs, new.results, strict=True):
            self.memory.write(self.handles[output], result)

    def _control_flow(self, op: Operation) -> None:
        """The op also passes on the contents of each buffer that it writes to."""
        if any(len(region.blocks) > 1 for region in op.regions):
            return self._rewrite_regions(op)
        is_loop = op.name in ("scf.for", "scf.while")
        rotation = self._enter_rotation(op)
        outer = self.memory.contents
        inits = [whole(self.handles[op.operands[3 + place]]) for place in rotation]
        names = [self.handles[op.regions[0].block.args[1 + place]] for place in rotation]
        visible = {buffer: value for buffer, value in outer.items() if buffer not in inits}
        visible |= {name: outer[init] for name, init in zip(names, inits, strict=True)}  # pyright: ignore

        passes = []
        for region in op.regions:
            if not region.blocks:
                region.add_block(Block([scf.YieldOp()]))
            block = region.block
            before = dict(visible)
            for buffer, value in visible.items() if is_loop else ():
                before[buffer] = block.insert_arg(value.type, len(block.args))
            self.memory.contents = dict(before)
            self.rewrite_block(block)
            passes.append((block, before, self.memory.contents))
        self.memory.contents = outer
        changed = [
            buffer
            for buffer in visible
            if buffer in names or any(old[buffer] is not new[buffer] for _, old, new in passes)
        ]

        successors = {
            name: self.handles[op.regions[0].block.args[1 + rotation[place]]]
            for place, name in zip(rotation, names, strict=True)
        }
        for block, before, after in passes:
            for buffer in reversed(visible) if is_loop else ():
                if buffer not in changed:
                    before[buffer].replace_all_uses_with(visible[buffer])
                    block.erase_arg(before[buffer])
            end = block.last_op
            own = [value for value in end.operands if value not in self.handles]
            end.operands = [*own, *(after[successors.get(buffer, buffer)] for buffer in changed)]

        kept = [result for result in op.results if not self._escapes.is_promoted(result)]
        if not changed and len(kept) == len(op.results):
            return None
        starts = [visible[buffer] for buffer in changed]
        operands = [value for value in op.operands if value not in self.handles]
        self.start_at(op)
        types = [value.type for value in (*kept, *starts)]
        new = self.build.add(_rebuilt(op, operands + starts * is_loop, types))
        for old, result in zip(kept, new.results, strict=False):
            old.replace_all_uses_with(result)
        last = dict(zip(changed, new.results[len(kept) :], strict=True))
        outer.update((buffer, value) for buffer, value in last.items() if buffer not in names)
        if rotation:
            self._leave_rotation(op, rotation, [last[name] for name in names])  # pyright: ignore
        self.insert_before(op)
        self._old_ops.append(op)
        return None

    def _enter_rotation(self, op: Operation) -> dict[int, int]:
        """Names the buffers that a loop carries. Returns the places of those that it swaps."""
        if op.name != "scf.for" or not any(map(self._escapes.is_promoted, op.results)):
            return {}
        rotation = {}
        for place, successor in (escapes.rotation_of(op) or {}).items():
            argument = op.regions[0].block.args[1 + place]
            self._old_arguments.append(argument)
            if place == successor:
                self.handles[argument] = self.handles[op.operands[3 + place]]
                self.handles[op.results[place]] = self.handles[argument]
            else:
                self.handles[argument] = Buffer()
                rotation[place] = successor
        inits = {whole(self.handles[op.operands[3 + place]]) for place in rotation}
        if len(inits) != len(rotation) or not inits <= self.memory.contents.keys():
            raise ValueError("the buffers that it swaps may alias; give it whole, distinct ones")
        return rotation

    def _leave_rotation(
        self, loop: Operation, rotation: dict[int, int], contents: Sequence[SSAValue]
    ) -> None:
        """Which buffer ends in which place depends on the number of trips."""
        phases = [{place: place for place in rotation}]
        while (following := {p: rotation[at] for p, at in phases[-1].items()}) != phases[0]:
            phases.append(following)
        phase = self._trips_modulo(loop, len(phases))
        if isinstance(phase, int):
            phases = [phases[phase]]
        tests = [self.build.compare("eq", phase, k) for k in range(1, len(phases))]
        held = dict(zip(rotation, contents, strict=True))
        inits = {place: whole(self.handles[loop.operands[3 + place]]) for place in rotation}
        for place in rotation:
            holders = [next(p for p in rotation if order[p] == place) for order in phases]
            value = held[holders[0]]
            handle = inits[phases[0][place]]
            for test, order, holder in zip(tests, phases[1:], holders[1:], strict=True):
                value = self.build.select(test, held[holder], value)
                handle = Either(test, inits[order[place]], handle)
            self.memory.write(inits[place], value)
            self.handles[loop.results[place]] = handle

    def _trips_modulo(self, loop: Operation, period: int) -> Index:
        bounds = [constant_number(value) for value in loop.operands[:3]]
        if None not in bounds and bounds[2] > 0:
            return len(range(*map(int, bounds))) % period
        build = self.build
        start, stop, step = map(build.index_cast, loop.operands[:3])
        length = build.value(arith.MaxSIOp(build.index(build.minus(stop, start)), build.index(0)))
        trips = build.value(arith.CeilDivSIOp(length, step))
        return build.value(arith.RemUIOp(trips, build.index(period)))


def _rebuilt(op: Operation, operands: Sequence[SSAValue], types: Sequence) -> Operation:
    """Takes the regions of `op`."""
    return type(op).create(
        operands=operands,
        result_types=types,
        properties=dict(op.properties),
        attributes=dict(op.attributes),
        regions=[op.detach_region(region) for region in op.regions],
    )
