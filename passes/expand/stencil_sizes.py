"""The size of a slice is computed from its source's, so that a chain can absorb the slice."""

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.movement import Concat, Pad, Slice
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.types import is_dynamic, shape_of
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.size_sums import SizeSums, sized_like


class SliceSizes:
    """`visit` takes ops in program order."""

    def __init__(self) -> None:
        self._sums = SizeSums()
        self._resized: set[SSAValue] = set()
        """The tensors that have their shape from a movement which adds or drops a few rows."""

    def _is_resized(self, op: Operation, value: SSAValue) -> bool:
        if isinstance(describe(op), Slice | Pad | Concat):
            source = op.operands[0]
            dimensions = range(len(shape_of(value)))
            if source in self._resized or len(shape_of(source)) != len(dimensions):
                return source in self._resized
            gaps = (
                self._sums.dimension(value, d) - self._sums.dimension(source, d) for d in dimensions
            )
            return any(gap.constant for gap in gaps)
        if op.name in ("tensor.empty", "tensor.splat"):
            # An output of a stencil's own ops. Other programs have no slices to speak of.
            return bool(self._resized)
        return sized_like(value, 0) in self._resized

    def visit(self, op: Operation) -> None:
        if isinstance(op, tensor.DimOp) and op.source in self._resized:
            d = constant_number(op.index)
            if d in range(len(shape_of(op.source))):
                self._compute(op, d)
        elif is_dynamic(op.results):
            self._resized.update(v for v in op.results if shape_of(v) and self._is_resized(op, v))

    def _compute(self, op: tensor.DimOp, d: int) -> None:
        size = self._sums.dimension(op.source, d)
        if len(size.terms) != 1:
            return
        (((value, dimension), factor),) = size.terms
        if value is op.source:
            return

        def emit(b: Expander, *_: object) -> SSAValue:
            unknown: Index = value if dimension is None else b.size(value, dimension)
            return b.index(b.plus(b.times(unknown, factor), size.constant))

        expansion(emit)(op)
