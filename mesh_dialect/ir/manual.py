"""Manual regions: stretches of an annotated function that are per-device code along some axes.

A region has no op of its own. Tensors enter through `mesh.to_local` and leave through
`mesh.to_global`, and each op between them lists the axes in `mesh.manual`, as does a function
that is called there. Along those axes, devices hold different values, so the solver leaves them be.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import ClassVar, Self

from xdsl.dialects.builtin import DenseArrayBase, TensorType
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.syntax import axes_attr, print_parts
from mesh_dialect.ir.types import shape_of, with_shape
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import divides
from mesh_dialect.sharding.tiles import local_shape

MANUAL = "mesh.manual"


def manual_axes(at: Operation | SSAValue) -> tuple[int, ...]:
    if isinstance(at, (OpResult, SSAValue)):
        at = unannotated(at)
        owner = at.op if isinstance(at, OpResult) else at.owner.parent_op()
        return () if owner is None else manual_axes(owner)
    listed = at.attributes.get(MANUAL)
    if listed is None or not isinstance(listed, DenseArrayBase):
        return ()
    return tuple(map(int, listed.get_values()))


def add_manual_axes(op: Operation, axes: Iterable[int]) -> None:
    if every := {*manual_axes(op), *axes}:
        op.attributes[MANUAL] = axes_attr(sorted(every))


@lru_cache(maxsize=64)
def free_mesh(mesh: Mesh, manual: Collection[int]) -> Mesh:
    """The devices that agree along the `manual` axes. The axes keep their numbers."""
    shape = [1 if number in manual else size for number, size in enumerate(mesh.shape)]
    return Mesh(shape, bandwidths=mesh.bandwidths, latencies=mesh.latencies) if manual else mesh


class BoundaryOp(IRDLOperation):
    """Its sharding names manual axes only. Others may split a dimension further."""

    GLOBAL_PORT: ClassVar[int]
    """0 if the operand is the tensor outside of the region, and 1 if the result is."""

    src = operand_def(TensorType)
    result = result_def(TensorType)
    shard = prop_def(ShardingAttr)

    def __init__(self, value: SSAValue, placement: Placement, type_: Attribute) -> None:
        properties = {"shard": ShardingAttr.of(placement)}
        super().__init__(operands=[value], result_types=[type_], properties=properties)

    def verify_(self) -> None:
        (name, sharding) = self.shard.placement
        types = (self.src.type, self.result.type)
        outer = types[self.GLOBAL_PORT]
        inner = types[1 - self.GLOBAL_PORT]
        mesh = find_mesh(self, name)
        shape = shape_of(outer)
        try:
            sharding.check(mesh, shape, f"@{name}")
        except ValueError as error:
            raise VerifyException(str(error)) from None
        is_even = all(map(divides, [mesh] * len(shape), sharding.split, shape))
        if not is_even or inner != with_shape(outer, local_shape(mesh, sharding, shape)):
            raise VerifyException(f"{sharding} does not cut {outer} evenly into tiles of {inner}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand = parser.parse_unresolved_operand()
        shard = ShardingAttr(ShardingAttr.parse_parameter(parser))
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        value = parser.resolve_operand(operand, parser.parse_type())
        parser.parse_punctuation("->")
        op = cls(value, shard.placement, parser.parse_type())
        op.attributes.update(attributes)
        return op

    def print(self, printer: Printer) -> None:
        sharding = f" {self.shard.placement}"
        types = (" : ", self.src.type, " -> ", self.result.type)
        print_parts(printer, " ", self.operands, sharding, self.attributes, *types)


@irdl_op_definition
class ToLocalOp(BoundaryOp):
    """Enters a manual region: each device goes on with its tile. It is ours, not upstream's.

    The ops of the region list its axes in the attribute `mesh.manual`, and may be collectives over
    them. The solver splits them along the other axes only. `mesh-localize` removes the boundaries.

    ```mlir
    %t = mesh.to_local %x <@m, [[0]]> {mesh.manual = array<i16: 0>}
        : tensor<6x12xf32> -> tensor<3x12xf32>
    ```
    """

    name = "mesh.to_local"
    GLOBAL_PORT: ClassVar[int] = 0


@irdl_op_definition
class ToGlobalOp(BoundaryOp):
    """Leaves a manual region: the devices' values are tiles of one tensor. It is ours as well.

    ```mlir
    %g = mesh.to_global %x <@m, [[0]]> : tensor<6x12xf32> -> tensor<12x12xf32>
    ```
    """

    name = "mesh.to_global"
    GLOBAL_PORT: ClassVar[int] = 1


def dissolve_regions(function: Operation) -> None:
    """In per-device code, all axes are manual, and a boundary changes nothing."""
    for op in list(function.walk()):
        op.attributes.pop(MANUAL, None)
        if isinstance(op, BoundaryOp):
            op.result.replace_all_uses_with(op.src)
            op.detach()
            op.erase()
