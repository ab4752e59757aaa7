"""`mesh-lower-slices`: `mesh.all_slice` spelled out."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.ir.queries import MeshShapeOp, ProcessMultiIndexOp
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.replacing import building_before, replace
from mesh_dialect.rules.local.scalars import Index


def _spell_out(build: DeviceBuilder, op: AllSliceOp) -> SSAValue:
    if not op.axes:
        return build.cast(op.input, op.result.type)
    dimension = op.slice_axis.value.data
    coordinates = build.add(ProcessMultiIndexOp(op.mesh_name, op.axes)).results
    sizes = build.add(MeshShapeOp(op.mesh_name, op.axes)).results
    position: Index = 0
    count: Index = 1
    for coordinate, size in zip(coordinates, sizes, strict=True):
        position, count = (
            build.plus(build.times(position, size), coordinate),
            build.times(count, size),
        )
    length = build.divide_evenly(build.size(op.input, dimension), count)
    window = build.times(position, length), op.inferred_shape()[dimension] or length
    return build.cast(build.slice(op.input, {dimension: window}), op.result.type)


@dataclass(frozen=True)
class LowerSlicesPass(AtomicPass):
    """Replaces `mesh.all_slice` by index arithmetic, an assert and `tensor.extract_slice`."""

    name = "mesh-lower-slices"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        for op in [op for op in module.walk() if isinstance(op, AllSliceOp)]:
            with building_before(op, op) as build:
                value = _spell_out(build, op)
            replace(op, value)
