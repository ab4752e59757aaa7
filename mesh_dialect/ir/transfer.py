"""`mesh.transfer`, which moves a tensor to the devices of another mesh."""

from typing import Self

from xdsl.dialects.builtin import DenseArrayBase, TensorType, UnitAttr, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.syntax import expect, parse_integers, print_parts
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.resharding.move import Move
from mesh_dialect.resharding.route import Route
from mesh_dialect.sharding.mesh import Mesh, format_shape
from mesh_dialect.sharding.tiles import local_shape


@irdl_op_definition
class TransferOp(IRDLOperation):
    """Moves a tensor of global `shape` from one mesh to another. It is ours, not upstream's.

    It stands in a [driver](sub-meshes.md#drivers). The operand is a tile of the first sharding, and
    the result a tile of the second. The meshes may have any devices; neither sharding is partial.
    An element crosses once, and the replicas of its target tile relay it among themselves. With
    `direct` after the second sharding, each replica is sent its own copy.

    ```mlir
    %a = mesh.transfer %x shape = [12, 12] from <@m, [[0]]> to <@m, [[], [1]]>
      : tensor<6x12xf32> -> tensor<12x4xf32>
    ```
    """

    name = "mesh.transfer"

    input = operand_def(TensorType)
    result = result_def(TensorType)
    shape = prop_def(DenseArrayBase.constr(i64))
    source_sharding = prop_def(ShardingAttr)
    target_sharding = prop_def(ShardingAttr)
    direct = opt_prop_def(UnitAttr)

    traits = traits_def(Pure())

    def __init__(
        self,
        value: SSAValue,
        shape: tuple[int, ...],
        source: Placement,
        target: Placement,
        target_mesh: Mesh,
        direct: bool = False,
    ) -> None:
        tile = with_shape(value.type, local_shape(target_mesh, target.sharding, shape))
        properties = {
            "shape": DenseArrayBase.from_list(i64, shape),
            "source_sharding": ShardingAttr.of(source),
            "target_sharding": ShardingAttr.of(target),
            "direct": UnitAttr() if direct else None,
        }
        super().__init__(operands=[value], result_types=[tile], properties=properties)

    @property
    def global_shape(self) -> tuple[int, ...]:
        return self.shape.get_values()

    @property
    def source(self) -> Placement:
        return self.source_sharding.placement

    @property
    def target(self) -> Placement:
        return self.target_sharding.placement

    @property
    def move(self) -> Move:
        here, source = self.source
        there, target = self.target
        ends = find_mesh(self, here), source, find_mesh(self, there), target
        return Move(*ends, self.global_shape, self.direct is not None)

    @property
    def route(self) -> Route:
        return self.move.route

    def verify_(self) -> None:
        if min(self.global_shape, default=0) < 0:
            raise VerifyException("the sizes in `shape` must be known, and not negative")
        if element_of(self.input) != element_of(self.result):
            raise VerifyException(
                f"the operand has elements of {element_of(self.input)}, "
                f"the result of {element_of(self.result)}"
            )
        self._verify_end(self.source, self.input)
        self._verify_end(self.target, self.result)

    def _verify_end(self, placement: Placement, tile: SSAValue) -> None:
        name, sharding = placement
        mesh = find_mesh(self, name)
        if not mesh.is_static:
            raise VerifyException(f"@{name} has a `?` axis, so its devices are not known")
        if sharding.partial:
            raise VerifyException(f"{placement} is partial; reduce the value on its own mesh")
        try:
            sharding.check(mesh, self.global_shape, f"@{name}")
        except ValueError as error:
            raise VerifyException(str(error)) from None
        if (expected := local_shape(mesh, sharding, self.global_shape)) != shape_of(tile):
            raise VerifyException(
                f"[{format_shape(self.global_shape)}] as {placement} has tiles of "
                f"[{format_shape(expected)}], not {tile.type}"
            )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand = parser.parse_unresolved_operand()
        expect(parser, "shape", "=")
        properties: dict[str, Attribute] = {
            "shape": DenseArrayBase.from_list(i64, parse_integers(parser))
        }
        for keyword, name in (("from", "source_sharding"), ("to", "target_sharding")):
            expect(parser, keyword)
            properties[name] = ShardingAttr(ShardingAttr.parse_parameter(parser))
        if parser.parse_optional_keyword("direct"):
            properties["direct"] = UnitAttr()
        attributes = parser.parse_optional_attr_dict()
        expect(parser, ":")
        value = parser.resolve_operand(operand, parser.parse_type())
        expect(parser, "->")
        return cls.create(
            operands=[value],
            result_types=[parser.parse_type()],
            properties=properties,
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        print_parts(printer, " ", self.input, f" shape = {list(self.global_shape)} from ")
        self.source_sharding.print_parameter(printer)
        printer.print_string(" to ")
        self.target_sharding.print_parameter(printer)
        direct = " direct" if self.direct is not None else ""
        print_parts(
            printer, direct, self.attributes, " : ", self.input.type, " -> ", self.result.type
        )
