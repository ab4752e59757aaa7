"""Reading linalg's loop nests, and building new ones from their bodies."""

from collections.abc import Iterable, Sequence

from xdsl.dialects import affine
from xdsl.dialects.builtin import AffineMapAttr, IntegerType, Signedness, i1
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap
from xdsl.rewriter import Rewriter

from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, Structured, structured
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import element_of, is_buffer, shape_of
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder

Point = tuple[AffineExpr, ...]
"""The indices of an element, or the counters of a nest, in terms of another nest's loops."""

_STRUCTURED = frozenset(STRUCTURED_OPS)


def point_of(loops: Iterable[int]) -> Point:
    return tuple(map(AffineExpr.dimension, loops))


def composed(indexing: AffineMap, counters: Point) -> Point:
    return tuple(index.replace_dims_and_symbols(counters, ()) for index in indexing.results)


def loops_in(indices: Iterable[AffineExpr]) -> list[int]:
    """The loops that are an index by themselves."""
    return [index.position for index in indices if isinstance(index, AffineDimExpr)]


def is_projection(indices: Point) -> bool:
    """Whether each index is a constant or a loop of its own."""
    constants = sum(isinstance(index, AffineConstantExpr) for index in indices)
    return len(set(loops_in(indices))) + constants == len(indices)


def is_signless(element: Attribute) -> bool:
    return not isinstance(element, IntegerType) or element.signedness.data == Signedness.SIGNLESS


def nest_of(op: Operation | Block) -> Structured | None:
    """Of a linalg op on tensors whose outputs are indexed alike, and written in full."""
    if not isinstance(op, Operation) or op.name not in _STRUCTURED:
        return None
    if not op.results or any(map(is_buffer, op.operands)):
        return None
    nest = structured(op)
    indexing, *others = nest.maps[len(nest.inputs) :]
    if any(other != indexing for other in others) or not is_projection(indexing.results):
        return None
    sized = zip(indexing.results, shape_of(op.results[0]), strict=True)
    is_full = all(isinstance(index, AffineDimExpr) or size == 1 for index, size in sized)
    return nest if is_full else None


def reduced_loops(nest: Structured) -> list[int]:
    return sorted(nest.maps[-1].unused_dims())


def map_of(op: Operation | Block) -> Structured | None:
    """Of an elementwise nest with one result, whose loop i runs through dimension i."""
    nest = nest_of(op)
    if nest is None or len(nest.outputs) > 1:
        return None
    return nest if nest.maps[-1] == AffineMap.identity(len(nest.iterators)) else None


def _dimensions(nest: Structured) -> dict[int, tuple[SSAValue, int]]:
    """For each loop, an operand's dimension that it runs through, of known size if possible."""
    found: dict[int, tuple[SSAValue, int]] = {}
    for value, indexing in zip((*nest.inputs, *nest.outputs), nest.maps, strict=True):
        for d, index in enumerate(indexing.results):
            if isinstance(index, AffineDimExpr) and (
                index.position not in found or shape_of(value)[d] is not None
            ):
                found[index.position] = value, d
    return dict(sorted(found.items()))


def known_extents(nest: Structured) -> list[int | None]:
    return [shape_of(value)[d] for value, d in _dimensions(nest).values()]


def extents(build: TensorBuilder, nest: Structured) -> list[Index]:
    return [build.size(value, d) for value, d in _dimensions(nest).values()]


def evaluated(build: TensorBuilder, index: AffineExpr, counters: Sequence[SSAValue]) -> SSAValue:
    if isinstance(index, AffineDimExpr):
        return counters[index.position]
    return build.value(
        affine.ApplyOp(counters, AffineMapAttr(AffineMap(len(counters), 0, (index,))))
    )


def copy_body(
    build: TensorBuilder,
    nest: Structured,
    arguments: Sequence[SSAValue | None],
    counters: Sequence[SSAValue],
) -> dict[SSAValue, SSAValue]:
    """Emits the scalar ops of `nest`, and gives the copy of each value. None is never read."""
    values: dict[SSAValue, SSAValue] = {
        old: new for old, new in zip(nest.body.args, arguments, strict=True) if new is not None
    }
    for op in list(nest.body.ops)[:-1]:
        copy = op.clone(values)
        build.block.add_op(copy)
        if op.parent is None or op.parent.parent is None:  # A named op's body has no locations.
            copy.location = build.location
        originals = zip(list(op.walk()), list(copy.walk()), strict=True)
        for original, inner in originals:
            if isinstance(inner, linalg.IndexOp):
                values[original.results[0]] = counters[integer(inner, "dim")]
                Rewriter.replace_op(inner, [], [values[original.results[0]]])
    return values


def results_of(nest: Structured, values: dict[SSAValue, SSAValue]) -> list[SSAValue]:
    assert nest.body.last_op is not None
    return [values.get(value, value) for value in nest.body.last_op.operands]


class NestBuilder:
    """A new `linalg.generic`. Its inputs are the tensors that its body has read."""

    def __init__(self, outer: TensorBuilder, loops: int, outputs: Sequence[SSAValue]) -> None:
        self._outer = outer
        self._outputs = outputs
        self._inputs: dict[tuple[SSAValue, Point], SSAValue] = {}
        self.build = TensorBuilder(Block(arg_types=map(element_of, outputs)))
        self.build.location = outer.location
        self.accumulators = self.build.block.args
        """The old elements of the outputs."""
        self.counters = [self.build.loop_index(loop) for loop in range(loops)]

    def read(self, value: SSAValue, indices: Point) -> SSAValue:
        if (value, indices) not in self._inputs:
            argument = self.build.block.insert_arg(element_of(value), len(self._inputs))
            self._inputs[value, indices] = argument
        return self._inputs[value, indices]

    def inline(
        self, nest: Structured, point: Point, arguments: Sequence[SSAValue | None]
    ) -> dict[SSAValue, SSAValue]:
        """Runs the body of `nest` with its loops at `point`."""
        counters = [evaluated(self.build, index, self.counters) for index in point]
        return copy_body(self.build, nest, arguments, counters)

    def keep_extents(self, sizes: Sequence[Index], written: Point) -> None:
        """linalg takes each loop's extent from an operand, so a loop without one gets a dummy."""
        known = {loop for _, indices in self._inputs for loop in loops_in(indices)}
        for loop in set(range(len(sizes))) - known - set(loops_in(written)):
            self.read(self._outer.empty([sizes[loop]], i1), point_of([loop]))

    def finish(self, elements: Sequence[SSAValue], written: Point) -> Operation:
        """`elements` go into the outputs at `written`."""
        body = self.build.block
        self.build.add(linalg.YieldOp(*elements))
        for op in reversed(list(body.ops)):
            if isinstance(op, linalg.IndexOp | affine.ApplyOp) and not op.results[0].uses:
                body.erase_op(op)
        loops = len(self.counters)
        points = [*(indices for _, indices in self._inputs), *[written] * len(self._outputs)]
        maps = [AffineMap(loops, 0, indices) for indices in points]
        kept = loops_in(written)
        iterators = ["parallel" if loop in kept else "reduction" for loop in range(loops)]
        inputs = [value for value, _ in self._inputs]
        return self._outer.generic(inputs, self._outputs, maps, iterators, body)
