"""Moves elementwise loop nests into the nests that read their results.

A nest that only copies (a fill, a broadcast, a transpose) moves into every reader. Any other moves
only if each of its elements is then still computed once. MLIR's own fusion has no such bound: it
would take a square root for each channel at every pixel, and hide matrix products.
"""

from dataclasses import dataclass, field

from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops, has_no_effect
from mesh_dialect.backends.llvm.rewrites.aliasing import BufferWrites
from mesh_dialect.backends.llvm.rewrites.index_boxes import unsliced
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    Point,
    composed,
    extents,
    is_projection,
    known_extents,
    loops_in,
    nest_of,
    point_of,
    reduced_loops,
    results_of,
)
from mesh_dialect.dialects.linalg.structured import Structured
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before

_MOST_TENSORS = 8
"""All that a fused nest reads is in memory at once, so a long sum of products must not fuse."""


def _is_elementwise(op: Operation, nest: Structured) -> bool:
    return len(op.results) == 1 and not reduced_loops(nest) and has_no_effect(op)


def _only_copies(nest: Structured) -> bool:
    return all(not op.operands for op in list(nest.body.ops)[:-1])


def _counters(nest: Structured, indices: Point) -> Point:
    """Where the loops of an elementwise nest stand when it writes the element at `indices`."""
    pairs = zip(nest.maps[-1].results, indices, strict=True)
    found = {own.position: index for own, index in pairs if isinstance(own, AffineDimExpr)}
    return tuple(found[loop] for loop in range(len(nest.iterators)))


def _normalized(indices: Point, extents: list[int | None]) -> Point:
    """Loops of one trip become 0, so that all spellings of an element are equal."""
    counters = tuple(
        AffineExpr.constant(0) if size == 1 else AffineExpr.dimension(loop)
        for loop, size in enumerate(extents)
    )
    return tuple(index.replace_dims_and_symbols(counters, ()) for index in indices)


def _reads(nest: Structured, point: Point) -> list[tuple[SSAValue, Point] | None]:
    """For each operand the element that the body reads, if it does."""
    operands = zip((*nest.inputs, *nest.outputs), nest.maps, nest.body.args, strict=True)
    return [
        (value, composed(indexing, point)) if argument.uses else None
        for value, indexing, argument in operands
    ]


@dataclass
class _Group:
    """A nest, with those that move into it."""

    extents: list[int | None]
    members: dict[Operation, Point]
    """Where each one's loops stand, from the last op to the first."""
    tensors: set[SSAValue] = field(default_factory=set)
    """The intermediate results of full size that it reads."""

    def covers(self, indices: Point) -> bool:
        """Whether each trip of the loops reads another element."""
        loops = {loop for loop, size in enumerate(self.extents) if size != 1}
        return is_projection(indices) and loops <= set(loops_in(indices))

    def tensors_of(self, nest: Structured, point: Point) -> set[SSAValue]:
        reads = filter(None, _reads(nest, point))
        wholes = (unsliced(value) for value, indices in reads if self.covers(indices))
        return {value for value in wholes if isinstance(value, OpResult)}


class _BlockFusion:
    def __init__(self, block: Block, writes: BufferWrites) -> None:
        self._nests = {op: nest for op in block.ops if (nest := nest_of(op))}
        self._groups: dict[Operation, _Group] = {}
        self._writes_before: dict[Operation, int] = {}
        """A nest may move only to an op with the same count of writes to buffers."""
        count = 0
        for op in block.ops:
            count += writes.may_write(op)
            self._writes_before[op] = count

    def run(self) -> None:
        roots = []
        for op, nest in reversed(self._nests.items()):
            if not self._join(op, nest):
                point = point_of(range(len(nest.iterators)))
                group = _Group(known_extents(nest), {op: point})
                group.tensors = group.tensors_of(nest, point)
                self._groups[op] = group
                roots.append(op)
        for op in roots:
            self._emit(op, self._groups[op])

    def _join(self, op: Operation, nest: Structured) -> bool:
        """Adds `op` to the group of its readers, if they have one and read it alike."""
        if not _is_elementwise(op, nest) or _only_copies(nest):
            return False
        result = op.results[0]
        readers = {use.operation for use in result.uses}
        groups = [self._groups.get(reader) for reader in readers]
        if not groups or (group := groups[0]) is None or any(g is not group for g in groups):
            return False
        root = next(iter(group.members))
        feeds_nests = any(use.operation in self._nests for use in root.results[0].uses)
        if _only_copies(self._nests[root]) and feeds_nests:
            return False  # Those readers will read `result` in its place.
        is_accumulator = result in self._nests[root].outputs and reduced_loops(self._nests[root])
        if is_accumulator or self._writes_before[op] != self._writes_before[root]:
            return False
        elements = {
            _normalized(indices, group.extents)
            for reader in readers
            for value, indices in filter(None, _reads(self._nests[reader], group.members[reader]))
            if value is result
        }
        if len(elements) != 1 or not group.covers(indices := elements.pop()):
            return False
        point = _counters(nest, indices)
        tensors = group.tensors - {result} | group.tensors_of(nest, point)
        if len(tensors) > max(_MOST_TENSORS, len(group.tensors)):
            return False
        group.members[op] = point
        group.tensors = tensors
        self._groups[op] = group
        return True

    def _copier(self, value: SSAValue, root: Operation) -> Structured | None:
        """The nest behind `value`, if it only copies, and may do so where `root` stands."""
        op = value.owner
        nest = nest_of(op)
        if nest is None or not _only_copies(nest):
            return None
        assert isinstance(op, Operation)
        reads_tensors = any(map(is_tensor, nest.inputs))
        is_unchanged = self._writes_before.get(op) == self._writes_before[root]
        return nest if _is_elementwise(op, nest) and (is_unchanged or not reads_tensors) else None

    def _emit(self, root: Operation, group: _Group) -> None:
        nest = self._nests[root]
        if len(group.members) == 1 and not any(self._copier(v, root) for v in nest.inputs):
            return
        is_reduction = bool(reduced_loops(nest))
        outputs = [self._destination(value, group) for value in nest.outputs]
        computed: dict[SSAValue, SSAValue] = {}

        def element(value: SSAValue, indices: Point) -> SSAValue:
            if value in computed:
                return computed[value]
            if copier := self._copier(value, root):
                return run(copier, _counters(copier, indices))[0]
            return fused.read(value, indices)

        def run(member: Structured, point: Point) -> list[SSAValue]:
            reads = _reads(member, point)
            accumulators = fused.accumulators if member is nest and is_reduction else ()
            arguments = [
                read and element(*read) for read in reads[: len(reads) - len(accumulators)]
            ]
            return results_of(member, fused.inline(member, point, [*arguments, *accumulators]))

        with emitting_before(root) as build:
            fused = NestBuilder(build, len(nest.iterators), outputs)
            elements: list[SSAValue] = []
            for member, point in reversed(group.members.items()):
                elements = run(self._nests[member], point)
                computed[member.results[0]] = elements[0]
            written = nest.maps[-1].results
            fused.keep_extents(extents(build, nest), written)
            results = fused.finish(elements, written).results
        Rewriter.replace_op(root, [], results)

    def _destination(self, output: SSAValue, group: _Group) -> SSAValue:
        while isinstance(output.owner, Operation) and output.owner in group.members:
            output = self._nests[output.owner].outputs[0]
        return output


def _measure_output(op: tensor.DimOp) -> None:
    """A nest's output has the sizes of its result, and asking that keeps no work alive."""
    while isinstance(source := op.operands[0], OpResult) and (nest := nest_of(source.op)):
        op.operands[0] = nest.outputs[source.index]


def fuse_loop_nests(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op, tensor.DimOp):
            _measure_output(op)
    writes = BufferWrites(module)
    for block in dict.fromkeys(op.parent for op in module.walk() if nest_of(op)):
        assert block is not None
        _BlockFusion(block, writes).run()
    erase_dead_ops(module)
