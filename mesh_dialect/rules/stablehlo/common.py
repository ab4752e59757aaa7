"""What the StableHLO rules share: combiners, and indices as tensors."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Operation, Region, SSAValue

from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import bit_width, is_boolean, is_unsigned
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.ir.types import element_of, shape_of, tensor_type
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import index_list
from mesh_dialect.sharding.mesh import Shape
from mesh_dialect.sharding.reduction import Reduction

_COMBINERS = {
    "stablehlo.add": Reduction.SUM,
    "stablehlo.multiply": Reduction.PRODUCT,
    "stablehlo.maximum": Reduction.MAX,
    "stablehlo.minimum": Reduction.MIN,
    "stablehlo.and": Reduction.BITWISE_AND,
    "stablehlo.or": Reduction.BITWISE_OR,
    "stablehlo.xor": Reduction.BITWISE_XOR,
}
_ON_BOOLEANS = {
    **dict.fromkeys((Reduction.SUM, Reduction.MAX), Reduction.BITWISE_OR),
    **dict.fromkeys((Reduction.PRODUCT, Reduction.MIN), Reduction.BITWISE_AND),
}


def combiner_kind(op: Operation) -> Reduction | None:
    kind = _COMBINERS.get(op.name)
    if kind is None or is_boolean(element := element_of(op.results[0])):
        return _ON_BOOLEANS.get(kind, kind) if kind else None
    return None if element.name == "complex" and kind in (Reduction.MAX, Reduction.MIN) else kind


def body_kinds(body: Region) -> list[Reduction] | None:
    """The kinds, if the body combines each of its pairs of arguments with one known op."""
    *ops, terminator = body.block.ops
    arguments, count = body.block.args, len(terminator.operands)
    kinds = []
    for i, value in enumerate(terminator.operands):
        op = value.owner
        if not isinstance(op, Operation) or set(op.operands) != {
            arguments[i],
            arguments[count + i],
        }:
            return None
        kinds.append(combiner_kind(op))
    return [kind for kind in kinds if kind] if all(kinds) and len(ops) == count else None


def emit(
    build: DeviceBuilder,
    name: str,
    operands: Sequence[SSAValue],
    shape: Shape | None = None,
    element: Attribute | None = None,
    **properties: Attribute,
) -> SSAValue:
    """A StableHLO op whose result has, by default, the type of its last operand."""
    shape = shape_of(operands[-1]) if shape is None else shape
    type_ = tensor_type(shape, element or element_of(operands[-1]))
    return build.value(make_op(f"stablehlo.{name}", operands, [type_], (), **properties))


def filled(build: DeviceBuilder, number: object, shape: Shape, element: Attribute) -> SSAValue:
    value = splat(number, tensor_type(shape, element))
    return emit(build, "constant", [], shape, element, value=value)


def spread(build: DeviceBuilder, index: Index, shape: Shape) -> SSAValue:
    """A tensor of i64 that is `index` everywhere."""
    if isinstance(index, int):
        return filled(build, index, shape, i64)
    boxed = build.full([], build.value(arith.IndexCastOp(index, i64)))
    return emit(build, "broadcast_in_dim", [boxed], shape, broadcast_dimensions=index_list([]))


def widen(build: DeviceBuilder, indices: SSAValue) -> SSAValue:
    """As i64, with what does not fit still too large."""
    element = element_of(indices)
    if is_unsigned(element) and bit_width(element) == 64:
        largest = filled(build, 2**62, shape_of(indices), element)
        indices = emit(build, "minimum", [largest, indices])
    return indices if element == i64 else emit(build, "convert", [indices], element=i64)


def clamped_index(build: DeviceBuilder, start: SSAValue, largest: int) -> Index:
    number = build.value(arith.IndexCastOp(build.element(widen(build, start)), INDEX))
    return build.clamp(number, 0, largest)
