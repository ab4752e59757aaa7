"""What a rule's hook sees when it builds one op's per-device form."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from mesh_dialect.descriptions.base import Description, FromOperand, Number
from mesh_dialect.dialects.dense import from_array
from mesh_dialect.dialects.properties import constant_attr, ints_in
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, with_shape
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import index_list
from mesh_dialect.rules.rule import Mask, Rule
from mesh_dialect.sharding.mesh import Axes, Shape
from mesh_dialect.sharding.tiles import is_padded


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
    portable: bool = False

    @property
    def result_shape(self) -> Shape:
        return shape_of(self.result_types[0])

    def axes_of(self, factors: Sequence[int]) -> Axes:
        return tuple(a for f in factors for a in self.shares[f] if not a.is_unsplit)

    def parts(self, axes: Axes) -> int:
        """Only for axes of known size."""
        return self.build.mesh.group_size(axes) or 1

    def offset(self, factor: int, length: Index) -> Index:
        """The global index at which this device's `length` rows of `factor` start."""
        return self.build.times(self.build.position(self.shares[factor]), length)

    def result_sizes(self, sizes: Sequence[Index]) -> list[Index]:
        """The result's tile, from its global `sizes`."""
        entries = zip(sizes, self.result_shape, self.rule.results[0], strict=True)
        return [
            self.build.divide_evenly(size, self.build.group_size(self.axes_of(factors)))
            if known is None
            else known
            for size, known, factors in entries
        ]

    def scalar(self, number: Number, element: Attribute) -> SSAValue:
        """A description's number, which an operand may hold as its only element."""
        if isinstance(number, int):
            return self.build.scalar(number, element)
        value = self.operands[number.operand]
        return self.build.element(value, [0] * len(shape_of(value)))

    def fill(self, fill: Number | Block) -> SSAValue:
        """The scalar that the op pads with."""
        if not isinstance(fill, Block):
            return self.scalar(fill, element_of(self.op.results[0]))
        values = dict(self.captured)
        *ops, terminator = fill.ops
        for inner in ops:
            self.build.add(inner.clone(values))
        return values[terminator.operands[0]]

    def index(self, number: Number) -> Index:
        if isinstance(number, int):
            return number
        build, value = self.build, self.operands[number.operand]
        return build.index_cast(build.element(build.signless(value))) if is_tensor(value) else value

    def number(self, index: Index) -> Number:
        """For a description that goes to `encoded`."""
        if isinstance(index, int):
            return index
        self.operands.append(index)
        return FromOperand(len(self.operands) - 1)

    def encoded(self, description: Description) -> Sequence[SSAValue]:
        """The op itself, changed to mean `description`."""
        assert description.encode is not None
        properties, constants, kept = description.encode(description, self.result_shape)
        for i, entries in constants.items():
            self._replace_constant(i, tuple(entries))
        if kept is not None:
            self.operands = [self.operands[i] for i in kept]
        lists = {k: index_list(v) for k, v in properties.items() if not isinstance(v, Attribute)}
        return self.clone(**cast(dict[str, Attribute], {**properties, **lists}))

    def _replace_constant(self, operand: int, entries: tuple[int, ...]) -> None:
        import numpy as np

        old = unannotated(self.op.operands[operand])
        attr: Any = constant_attr(old)
        assert isinstance(old, OpResult)
        if entries and ints_in(attr) != entries:
            new = from_array(np.reshape(entries, attr.type.get_shape()), attr.type)
            constant = old.op.clone()
            for holder in (constant.properties, constant.attributes):
                holder.update({key: new for key, value in holder.items() if value is attr})
            self.operands[operand] = self.build.value(constant)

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

    def hand_attributes_to(self, generic: Operation) -> None:
        """Those of a named op, such as strides, mean nothing on the generic that stands for it."""
        for name, value in self.op.attributes.items():
            if self.op.name == generic.name or name.startswith("mesh."):
                generic.attributes[name] = value

    def on(self, operands: Sequence[SSAValue], shape: Shape) -> "LocalOp":
        """The same op on other operands, with a result of another shape."""
        types = [with_shape(self.result_types[0], shape)]
        return replace(self, operands=list(operands), result_types=types)

    def padded_rows(
        self, operand: int, reduced_only: bool, but: Container[int] = ()
    ) -> dict[int, tuple[Axes, int, int]]:
        """The real rows of the operand's padded dimensions, as `keep_rows` takes them."""
        sizes = shape_of(self.op.operands[operand])
        return {
            d: (self.shares[factors[0]], 0, size or 0)
            for d, (factors, size) in enumerate(
                zip(self.rule.operands[operand], sizes, strict=True)
            )
            if len(factors) == 1
            and factors[0] not in but
            and (not reduced_only or factors[0] in self.rule.reduced)
            and is_padded(self.build.mesh, self.shares[factors[0]], size)
        }

    def mask_padding(self, masks: Iterable[Mask], but: Container[int] = ()) -> None:
        """Along all factors `but` those."""
        for operand, kind, reduced_only in masks:
            if rows := self.padded_rows(operand, reduced_only, but):
                fill = self.build.neutral(kind, element_of(self.operands[operand]))
                self.operands[operand] = self.build.keep_rows(self.operands[operand], rows, fill)
