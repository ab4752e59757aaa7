"""One result of a `stencil.apply`, as a `linalg.generic` on slices."""

from collections.abc import Hashable, Sequence
from itertools import product
from typing import NamedTuple

from xdsl.dialects import stencil, tensor
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_unused, is_removable
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import projection
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.stencil import FROM_APPLY
from mesh_dialect.passes.stencil.grid_boxes import (
    Domain,
    Read,
    contains,
    reads_of,
    text_of,
    unlike_dimensions,
)
from mesh_dialect.rules.local.tensors import TensorBuilder, index_list, static_shape
from mesh_dialect.rules.unlike_bounds import UNLIKE_BOUNDS


class Grid(NamedTuple):
    """A tensor that holds the points of `domain`."""

    tensor: SSAValue
    domain: Domain

    @staticmethod
    def empty(build: TensorBuilder, domain: Domain, like: SSAValue) -> "Grid":
        return Grid(build.empty([*map(len, domain)], element_of(like)), domain)

    def _starts(self, points: Domain, verb: str) -> dict[int, int]:
        if not contains(self.domain, points):
            raise ValueError(f"it {verb} {text_of(points)}, but only {text_of(self.domain)} exists")
        return {d: rows.start - self.domain[d].start for d, rows in enumerate(points)}

    def cut(self, build: TensorBuilder, points: Domain) -> SSAValue:
        starts = self._starts(points, "reads")
        return build.slice(self.tensor, {d: (at, len(points[d])) for d, at in starts.items()})

    def cut_for(self, build: TensorBuilder, points: Domain, target: Domain) -> SSAValue:
        """For a grid on `target`. If their tiles cannot line up, the solver is to warn."""
        piece = self.cut(build, points)
        if unlike := unlike_dimensions(self.domain, target):
            if piece is self.tensor:
                shape = static_shape(piece)
                lists = [0] * len(shape), shape, [1] * len(shape)
                piece = build.value(tensor.ExtractSliceOp(piece, *lists, piece.type))
            assert isinstance(piece, OpResult)
            piece.op.attributes[UNLIKE_BOUNDS] = index_list(unlike)
        return piece

    def written(self, build: TensorBuilder, piece: SSAValue, points: Domain) -> "Grid":
        starts = self._starts(points, "writes")
        whole = piece if points == self.domain else build.insert(piece, self.tensor, starts)
        return Grid(whole, self.domain)


def may_skip_points(apply: stencil.ApplyOp) -> bool:
    return any(isinstance(op, stencil.StoreResultOp) and not op.operands for op in apply.walk())


def _formula(value: SSAValue, at: Sequence[int], known: dict[Hashable, int]) -> int:
    """A number for what `value` computes, with offsets counted from the point `at`."""
    if (value, *at) in known:
        return known[value, *at]
    form: Hashable = value
    if isinstance(value, OpResult):
        op = value.op
        inner = [
            v for each in op.walk() if each is not op and not each.results for v in each.operands
        ]
        operands = tuple(_formula(v, at, known) for v in (*op.operands, *inner))
        details: Hashable = tuple(op.properties.items())
        if isinstance(op, stencil.IndexOp):
            d = op.dim.value.data
            details = d, [*op.offset][d] - at[d]
        elif isinstance(op, stencil.DynAccessOp):
            details = None
        elif reads := reads_of(op):
            pairs = zip(reads[0].dimensions, reads[0].offset, strict=True)
            details = tuple((d, by - at[d]) for d, by in pairs)
        form = op.name, value.index, value.type, details, operands
    known[value, *at] = known.setdefault(form, len(known))
    return known[value, *at]


def _returned(apply: stencil.ApplyOp, result: int) -> int:
    """The operand of the apply's terminator. An unrolled body repeats it for some points."""
    end = terminator_of(apply.region)
    assert isinstance(end, stencil.ReturnOp)
    first = result * end.unroll_factor
    if end.unroll is not None:
        known: dict[Hashable, int] = {}
        copies = zip(end.arg[first:], product(*map(range, end.unroll)), strict=False)
        if len({_formula(value, at, known) for value, at in copies}) > 1:
            raise ValueError("its unrolled points compute different things; unroll it later")
    return first


class _Body:
    """Its last argument is the point's old value, and each other one is a read."""

    def __init__(self, apply: stencil.ApplyOp, result: int, points: Domain, old: SSAValue) -> None:
        self.block = Block(arg_types=[element_of(old)])
        self.reads: dict[Read, SSAValue] = {}
        self._old = self.block.args[0]
        self._build = build = TensorBuilder(self.block)
        build.location = apply.location
        self._point = [build.plus(build.loop_index(d), rows.start) for d, rows in enumerate(points)]
        source = apply.region.block
        values: dict[SSAValue, SSAValue] = dict(zip(source.args, apply.args, strict=True))
        *originals, end = source.ops
        self.block.add_ops([op.clone(values) for op in originals])
        build.add(YieldOp(values[end.operands[_returned(apply, result)]]))
        for original in (inner for op in originals for inner in op.walk()):
            if original.name.startswith("stencil."):
                if not original.results:
                    raise ValueError(f"it has a {original.name}, which xDSL does not lower either")
                self._replace(original, values[original.results[0]].owner)  # pyright: ignore[reportArgumentType]
        for value in [value for op in self.block.walk() for value in op.results]:
            if isinstance(value.type, stencil.ResultType):
                Rewriter.replace_value_with_new_type(value, value.type.elem)
        erase_unused(self.block.walk(), is_removable)
        for read in [read for read, value in self.reads.items() if value.first_use is None]:
            self.block.erase_arg(self.reads.pop(read))  # pyright: ignore[reportArgumentType]

    def _argument(self, read: Read, op: Operation) -> SSAValue:
        if read not in self.reads:
            self.reads[read] = self.block.insert_arg(op.results[0].type, len(self.reads))
        return self.reads[read]

    def _replace(self, original: Operation, op: Operation) -> None:
        build = TensorBuilder(Block())
        build.location = op.location
        if isinstance(op, stencil.IndexOp):
            d = op.dim.value.data
            if not 0 <= d < min(len(self._point), len(op.offset)):
                raise ValueError(f"a stencil.index asks for dimension {d}, which it lacks")
            value = build.index(build.plus(self._point[d], [*op.offset][d]))
        elif isinstance(op, stencil.StoreResultOp):
            value = op.operands[0] if op.operands else self._old
        elif reads := reads_of(original):
            value = self._argument(reads[0], op)
            # A dyn_access picks among the neighbours within its bounds.
            for read in reads[1:]:
                places = zip(op.operands[1:], self._point, read.offset, strict=True)
                hits = [build.compare("eq", index, build.plus(at, by)) for index, at, by in places]
                value = build.select(build.all_of(hits), self._argument(read, op), value)
        else:
            raise ValueError(f"it has a {op.name} in its body")
        Rewriter.inline_block(build.block, InsertPoint.before(op))
        Rewriter.replace_op(op, [], [value])


def _spread(build: TensorBuilder, source: Grid, read: Read, points: Domain, frame: Domain) -> Grid:
    """What `read` gives of a grid with fewer dimensions, at each of `points`.

    It moves first, while it is small.
    """
    own = read._replace(offset=(0,) * len(read.offset))
    moved = source
    if any(read.offset) or source.domain != own.domain(frame):
        piece = source.cut_for(build, read.domain(points), own.domain(frame))
        blank = Grid.empty(build, own.domain(frame), piece)
        moved = blank.written(build, piece, own.domain(points))
    body = Block(arg_types=[element_of(source.tensor)] * 2)
    body.add_op(YieldOp(body.args[0]))
    maps = [projection(len(frame), read.dimensions), AffineMap.identity(len(frame))]
    output = Grid.empty(build, frame, source.tensor).tensor
    op = build.generic([moved.tensor], [output], maps, ["parallel"] * len(frame), body)
    return Grid(op.results[0], frame)


def write_result(
    build: TensorBuilder,
    apply: stencil.ApplyOp,
    result: int,
    grids: dict[int, Grid],
    points: Domain,
    into: Grid,
) -> Grid:
    """`into` with those points of one result. `grids` has the apply's temps and fields."""
    body = _Body(apply, result, points, into.tensor)
    inputs = []
    for read in body.reads:
        source = grids[read.operand]
        if len(read.dimensions) == len(points):
            inputs.append(source.cut_for(build, read.domain(points), into.domain))
        else:
            inputs.append(_spread(build, source, read, points, into.domain).cut(build, points))
    # Without a slice among its operands, no chain would take the op.
    if not inputs or body.block.args[-1].first_use:
        output = into.cut(build, points)
    else:
        output = Grid.empty(build, points, into.tensor).tensor
    maps = [AffineMap.identity(len(points))] * (len(inputs) + 1)
    op = build.generic(inputs, [output], maps, ["parallel"] * len(points), body.block)
    op.attributes[FROM_APPLY] = UnitAttr()
    return into.written(build, op.results[0], points)
