"""Replacing one mesh op by what a builder emits in front of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.diagnostics import position_in
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.symbols import find_mesh_op
from mesh_dialect.rules.local.devices import DeviceBuilder


@contextmanager
def building_before(place: Operation, like: OnMeshOp) -> Iterator[DeviceBuilder]:
    """A builder on the mesh of `like`. Its collectives keep that op's cause."""
    build = DeviceBuilder(Block(), find_mesh_op(like, like.mesh_name))
    build.cause = like.location
    if position_in(place.location):
        build.location = place.location
    yield build
    assert place.parent is not None
    for op in list(build.block.ops):
        place.parent.insert_op_before(build.block.detach_op(op), place)


def replace(op: Operation, value: SSAValue) -> None:
    op.results[0].replace_all_uses_with(value)
    assert op.parent is not None
    op.parent.erase_op(op)
