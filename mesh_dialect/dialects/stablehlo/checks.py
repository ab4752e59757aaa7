"""What the verifiers share. A `?` fits any size."""

from collections.abc import Sequence

from xdsl.dialects.builtin import AnyFloat, ComplexType, IntegerType, TensorType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.dialects.definitions import compatible, require
from mesh_dialect.dialects.properties import ints
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.sharding.mesh import Shape, format_shape

KIND_NAMES = {"b": "i1", "i": "integers", "f": "floats", "c": "complex numbers"}


def kind_of(element: Attribute) -> str:
    """A key of `KIND_NAMES`, or `?`."""
    if isinstance(element, IntegerType):
        return "b" if element.width.data == 1 else "i"
    if isinstance(element, ComplexType):
        return "c"
    return "f" if isinstance(element, AnyFloat) else "?"


def expect_shape(value: SSAValue, shape: Sequence[int | None], what: str = "the result") -> None:
    if not compatible(shape_of(value), tuple(shape)):
        wanted = f"shape {format_shape(tuple(shape))}" if shape else "rank 0"
        raise ValueError(f"{what} is {value.type}, but must have {wanted}")


def expect_kind(value: SSAValue, kinds: str, what: str = "the operand") -> None:
    if kind_of(element_of(value)) not in kinds:
        wanted = " or ".join(KIND_NAMES[kind] for kind in kinds)
        raise ValueError(f"{what} is {value.type}, but must hold {wanted}")


def same_elements(first: SSAValue, *rest: SSAValue) -> None:
    element = element_of(first)
    for value in rest:
        other = element_of(value)
        if other is not element and other != element:
            raise ValueError(f"{first.type} and {value.type} must have one element type")


def same_shapes(first: SSAValue, *rest: SSAValue) -> None:
    for value in rest:
        if value.type is not first.type and not compatible(shape_of(first), shape_of(value)):
            raise ValueError(f"{first.type} and {value.type} must have one shape")


def same_types(actual: Sequence[Attribute], wanted: Sequence[Attribute], what: str) -> None:
    def alike(a: Attribute, b: Attribute) -> bool:
        if a is b or a == b:
            return True
        tensors = isinstance(a, TensorType) and isinstance(b, TensorType)
        return tensors and element_of(a) == element_of(b) and compatible(shape_of(a), shape_of(b))

    if len(actual) != len(wanted) or not all(map(alike, actual, wanted)):
        have, want = (", ".join(map(str, types)) for types in (actual, wanted))
        raise ValueError(f"{what} are ({have}), but must be ({want})")


def check_dimensions(dimensions: Sequence[int], rank: int, what: str) -> None:
    for dimension in dimensions:
        if not 0 <= dimension < rank:
            raise ValueError(f"{what}: dimension {dimension} is out of range for rank {rank}")
    if len(set(dimensions)) != len(dimensions):
        raise ValueError(f"{what}: {list(dimensions)} repeats a dimension")


def sized(op: Operation, name: str, length: int, default: int | None = None) -> tuple[int, ...]:
    """A list property with `length` entries, all `default` if it is absent or empty."""
    values = ints(op, name, ())
    if not values and default is not None:
        return (default,) * length
    if len(values) != length:
        raise ValueError(f"{name} has {len(values)} entries, but must have {length}")
    return values


def check_region(
    region: Region, arguments: Sequence[Attribute], results: Sequence[Attribute], what: str
) -> Block:
    require(len(region.blocks) == 1, f"{what} must have one block")
    block = region.block
    end = block.last_op
    if end is None or end.name != "stablehlo.return":
        raise ValueError(f"{what} must end with stablehlo.return")
    same_types(block.arg_types, arguments, f"the arguments of {what}")
    same_types(end.operand_types, results, f"the results of {what}")
    return block


def check_slice_fits(sizes: Shape, shape: Shape) -> None:
    for size, whole in zip(sizes, shape, strict=True):
        if size is not None and whole is not None:
            require(0 <= size <= whole, f"a slice of {size} does not fit a dimension of {whole}")
