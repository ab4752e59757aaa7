"""`mesh.mesh`, which declares a mesh."""

from __future__ import annotations

from typing import Any, Self

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    IntegerType,
    StringAttr,
    SymbolRefAttr,
    f64,
    i64,
)
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir.syntax import expect
from mesh_dialect.ir.types import from_sentinels, to_sentinels
from mesh_dialect.sharding.mesh import Mesh

_KNOWN_ATTRIBUTES = ("device_ids", "axis_names", "bandwidths", "latencies", "parent", "offsets")


@irdl_op_definition
class MeshOp(IRDLOperation):
    """Declares a grid of devices, numbered row-major. A size may be `?`.

    Optional attributes: `device_ids = array<i64: ...>`, the global id at each position;
    `axis_names = ["x", "y"]`; `bandwidths` (bytes a second) and `latencies` (seconds), each an
    `array<f64: ...>` with one entry per axis. A sub-mesh has `parent = @mesh` and
    `offsets = array<i64: ...>` in place of ids: it is the block of its parent that starts there.

    ```mlir
    mesh.mesh @all(shape = 2x4) {axis_names = ["stage", "model"]}
    mesh.mesh @second(shape = 1x4) {parent = @all, offsets = array<i64: 1, 0>}
    ```
    """

    name = "mesh.mesh"

    sym_name = prop_def(StringAttr)
    shape = prop_def(DenseArrayBase.constr(i64))

    traits = traits_def(SymbolOpInterface())

    def __init__(self, name: str, mesh: Mesh) -> None:
        attributes: dict[str, Attribute] = {}
        if mesh.device_ids:
            attributes["device_ids"] = DenseArrayBase.from_list(i64, mesh.device_ids)
        if mesh.axis_names:
            attributes["axis_names"] = ArrayAttr(map(StringAttr, mesh.axis_names))
        if mesh.bandwidths:
            attributes["bandwidths"] = DenseArrayBase.from_list(f64, mesh.bandwidths)
        if mesh.latencies:
            attributes["latencies"] = DenseArrayBase.from_list(f64, mesh.latencies)
        shape = DenseArrayBase.from_list(i64, to_sentinels(mesh.shape))
        super().__init__(
            properties={"sym_name": StringAttr(name), "shape": shape}, attributes=attributes
        )

    @property
    def value(self) -> Mesh:
        """The mesh that this op declares. Raises a VerifyException if it is malformed."""
        parent = self._parent_mesh()
        key = (parent, self.shape, *map(self.attributes.get, _KNOWN_ATTRIBUTES))
        # Every collective asks, and checking the ids takes a step per device.
        cached = getattr(self, "_cached", None)
        if cached is None or cached[0] != key:
            try:
                cached = self._cached = (key, self._build(parent))
            except ValueError as error:
                raise VerifyException(str(error)) from None
        return cached[1]

    def _parent_mesh(self) -> Mesh | None:
        reference = self.attributes.get("parent")
        if reference is None:
            return None
        if not isinstance(reference, SymbolRefAttr):
            raise VerifyException("`parent` must name a mesh, as in `parent = @all`")
        earlier = self.prev_op
        while earlier is not None:
            if isinstance(earlier, MeshOp) and earlier.sym_name == reference.root_reference:
                return earlier.value
            earlier = earlier.prev_op
        raise VerifyException(f"the parent {reference} must be a mesh declared above this one")

    def _numbers(self, name: str, integers: bool) -> Any:
        attribute = self.attributes.get(name)
        if attribute is None:
            return None
        if not isinstance(attribute, DenseArrayBase) or (
            integers and not isinstance(attribute.elt_type, IntegerType)
        ):
            raise ValueError(f"`{name}` must be an array<{'i64' if integers else 'f64'}: ...>")
        return attribute.get_values()

    def _axis_names(self) -> list[str] | None:
        names = self.attributes.get("axis_names")
        if names is None:
            return None
        if not isinstance(names, ArrayAttr) or not all(isinstance(n, StringAttr) for n in names):
            raise ValueError('`axis_names` must be a list of strings, as in ["x", "y"]')
        return [name.data for name in names]

    def _build(self, parent: Mesh | None) -> Mesh:
        shape = from_sentinels(self.shape.get_values())
        ids = self._numbers("device_ids", True)
        offsets = self._numbers("offsets", True)
        inherited = Mesh(shape)
        if parent is not None:
            if ids is not None:
                raise ValueError("a sub-mesh takes its devices from `parent`, not `device_ids`")
            inherited = parent.sub_mesh(offsets or [0] * len(shape), inherited.static_shape)
            ids = inherited.device_ids
        elif offsets is not None:
            raise ValueError("`offsets` needs a `parent` mesh")
        names = self._axis_names()
        return Mesh(
            shape,
            ids,
            inherited.axis_names if names is None else names,
            bandwidths=self._numbers("bandwidths", False) or inherited.bandwidths,
            latencies=self._numbers("latencies", False) or inherited.latencies,
        )

    def verify_(self) -> None:
        _ = self.value

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name()
        with parser.in_parens():
            expect(parser, "shape", "=")
            start = parser.pos
            sizes = parser.parse_dimension_list()
            if not sizes or max(sizes) >= 2**63:
                parser.raise_error("expected a mesh shape such as 2x4", start)
        return cls.create(
            properties={"sym_name": name, "shape": DenseArrayBase.from_list(i64, sizes)},
            attributes=parser.parse_optional_attr_dict(),
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        with printer.in_parens():
            printer.print_string("shape = ")
            printer.print_dimension_list(self.shape.get_values())
        printer.print_op_attributes(self.attributes)
