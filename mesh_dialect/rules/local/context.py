"""What a rule's hook sees when it builds one op's per-device form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.sharding.mesh import Axes, Shape
from mesh_dialect.sharding.tiles import is_padded

if TYPE_CHECKING:
    from mesh_dialect.rules.rule import Rule


@dataclass
class LocalOp:
    op: Operation
    """The global op."""
    rule: Rule
    shares: tuple[Axes, ...]
    """The axes that split each factor."""
    operands: list[SSAValue]
    """Local values."""
    captured: dict[SSAValue, SSAValue]
    """The local form of what the op's regions use from outside."""
    result_types: list[Attribute]
    build: DeviceBuilder

    @property
    def result_shape(self) -> Shape:
        return shape_of(self.result_types[0])

    def axes_of(self, factors: Sequence[int]) -> Axes:
        return tuple(a for f in factors for a in self.shares[f] if not a.is_unsplit)

    def offset(self, factor: int, length: Index) -> Index:
        """The global index at which this device's `length` rows of `factor` start."""
        return self.build.times(self.build.position(self.shares[factor]), length)

    def clone(self, **properties: Attribute) -> Sequence[SSAValue]:
        """The op itself, on `operands` and `result_types`, with some properties changed."""
        op = self.op
        attributes, own = dict(op.attributes), dict(op.properties)
        for name, value in properties.items():
            (attributes if name in attributes else own)[name] = value
        regions = []
        for region in op.regions:
            regions.append(type(region)())
            region.clone_into(regions[-1], 0, dict(self.captured))
        local = type(op).create(
            operands=self.operands,
            result_types=self.result_types,
            properties=own,
            attributes=attributes,
            regions=regions,
        )
        return self.build.add(local).results

    def padded_rows(self, operand: int, reduced_only: bool) -> dict[int, tuple[Axes, int, int]]:
        """The real rows of the operand's padded dimensions, as `keep_rows` takes them."""
        sizes = shape_of(self.op.operands[operand])
        return {
            d: (self.shares[factors[0]], 0, size or 0)
            for d, (factors, size) in enumerate(
                zip(self.rule.operands[operand], sizes, strict=True)
            )
            if len(factors) == 1
            and (not reduced_only or factors[0] in self.rule.reduced)
            and is_padded(self.build.mesh, self.shares[factors[0]], size)
        }

    def mask_padding(self) -> None:
        for operand, kind, reduced_only in self.rule.masks:
            if rows := self.padded_rows(operand, reduced_only):
                fill = self.build.neutral(kind, element_of(self.operands[operand]))
                self.operands[operand] = self.build.keep_rows(self.operands[operand], rows, fill)
