"""The buffers of the grids that a loop carries."""

from math import prod

from xdsl.dialects import arith, bufferization, memref
from xdsl.dialects.builtin import MemRefType, StridedLayoutAttr, UnitAttr
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, SSAValue

from mesh_dialect.backends.llvm.rewrites.grid_steps import Step
from mesh_dialect.backends.llvm.rewrites.index_boxes import (
    IndexBox,
)
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.sharding.tiles import ceil_div

_VECTOR_BYTES = 32


def store(build: TensorBuilder, content: SSAValue | Attribute, buffer: SSAValue) -> None:
    if isinstance(content, SSAValue):
        copy = bufferization.MaterializeInDestinationOp.create
        build.add(copy(operands=[content, buffer], properties={"writable": UnitAttr()}))
    else:
        scalar = build.value(arith.ConstantOp(content))  # pyright: ignore
        build.add(linalg.FillOp([scalar], [buffer], []))


def writable(build: TensorBuilder, buffer: SSAValue) -> SSAValue:
    return build.value(bufferization.ToTensorOp(buffer, restrict=True, writable=True))


def copy_of(build: TensorBuilder, value: SSAValue) -> SSAValue:
    return build.value(bufferization.AllocTensorOp(value.type, copy=value))


class Slots:
    """One array for all grids of a type, with room around each for any of their ghost rows."""

    def __init__(self, build: TensorBuilder, step: Step, count: int) -> None:
        self._whole = step.whole
        self._element = element_of(step.old[0])
        boxes = [step.whole, *(view.box for view in step.views.values())]
        self._lows = [-min(rows.start for rows in along) for along in zip(*boxes, strict=True)]
        stops = [max(rows.stop for rows in along) for along in zip(*boxes, strict=True)]
        lanes = ceil_div(_VECTOR_BYTES, byte_size(self._element))
        if stops[-1] >= 8 * lanes:  # What a step writes of a long row starts at a whole vector.
            first = max((writing.box[-1].start for writing in step.writings.values()), default=0)
            self._lows[-1] += -(self._lows[-1] + first) % lanes
            stops[-1] += -(self._lows[-1] + stops[-1]) % lanes
        self._shape = [low + stop for low, stop in zip(self._lows, stops, strict=True)]
        type_ = MemRefType(self._element, [count, *self._shape])
        self._array = build.value(memref.AllocOp([], [], type_, layouts.ALIGNMENT))

    def buffer(
        self, build: TensorBuilder, slot: Index, box: IndexBox, shift: Index = 0
    ) -> SSAValue:
        """`shift` moves `box` along the first dimension."""
        sizes = list(map(len, box))
        first, *others = [low + rows.start for low, rows in zip(self._lows, box, strict=True)]
        strides = [prod(self._shape[d + 1 :]) for d in range(len(box))]
        type_ = MemRefType(self._element, sizes, StridedLayoutAttr(strides, None))
        lists = (
            [build.index(slot), build.plus(shift, first), *others],
            [1, *sizes],
            [1] * (len(box) + 1),
        )
        return build.value(memref.SubviewOp.get(self._array, *lists, type_))
