"""An op's properties as plain values, by the names that MLIR's generic form gives them."""

import re
from typing import TYPE_CHECKING, Any, cast

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DictionaryAttr,
    IntAttr,
    IntegerAttr,
    UnregisteredOp,
)
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.dense import splat_value, to_array
from mesh_dialect.ir.shard_op import unannotated

if TYPE_CHECKING:
    import numpy as np

FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
"""What a framework tells XLA about an op, such as where to run it and with which others."""
# A splat that stands for more integers than this is data, and not a list of sizes.
_LONGEST_LIST = 2**24
_CONSTANT_OPS = {"arith.constant", "stablehlo.constant", "tosa.const", "tosa.const_shape"}


def name_of(op: Operation) -> str:
    """The op's name, even if it is not registered."""
    if op.name == UnregisteredOp.name and isinstance(op, UnregisteredOp):  # The name is quicker.
        return op.op_name.data
    return op.name


def _number(attr: Attribute) -> int | None:
    if isinstance(attr, IntegerAttr):
        return abs(attr.value.data) if getattr(attr.type, "bitwidth", 0) == 1 else attr.value.data
    return attr.data if isinstance(attr, IntAttr) else None


def ints_in(attr: Attribute | None) -> tuple[int, ...] | None:
    """The integers of `array<...>`, `dense<...>` (flattened) or `[...]`; None for anything else."""
    if isinstance(attr, ArrayAttr):
        values = tuple(map(_number, attr.data))
    elif isinstance(attr, DenseArrayBase | DenseIntOrFPElementsAttr):
        values = tuple(attr.get_values())
        if isinstance(attr, DenseIntOrFPElementsAttr) and len(values) == 1:
            if attr.type.element_count() > _LONGEST_LIST:
                return None
            values *= attr.type.element_count()
    else:
        return None
    if not all(isinstance(value, int) for value in values):
        return None
    numbers = cast(tuple[int, ...], values)
    if not isinstance(attr, ArrayAttr) and getattr(attr.get_element_type(), "bitwidth", 0) == 1:
        return tuple(map(abs, numbers))
    return numbers


def ints(op: Operation, name: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """A list of integers. Without a default, a missing one is an error."""
    attr = op.get_attr_or_prop(name)
    values = default if attr is None else ints_in(attr)
    if values is None:
        raise MeshError(f"{op.name} needs a list of integers as its '{name}'", op)
    return values


def integer(op: Operation, name: str, default: int | None = None) -> int:
    """An integer, or a boolean as 0 or 1. Without a default, a missing one is an error."""
    attr = op.get_attr_or_prop(name)
    value = default if attr is None else _number(attr)
    if value is None:
        raise MeshError(f"{op.name} needs an integer as its '{name}'", op)
    return value


def constant_attr(value: SSAValue) -> Attribute | None:
    """The attribute of the constant op that defines `value`, if one does, annotated or not."""
    value = unannotated(value)
    if not isinstance(value, OpResult) or value.op.name not in _CONSTANT_OPS:
        return None
    attr = value.op.get_attr_or_prop("value")
    return value.op.get_attr_or_prop("values") if attr is None else attr


def constant_number(value: SSAValue) -> Any:
    """The number that fills `value`, if a constant op defines it so; otherwise None."""
    attr = constant_attr(value)
    return None if attr is None else splat_value(attr)


def constant_of(value: SSAValue) -> "np.ndarray[Any, Any] | None":
    """The contents of `value` if a constant op defines it and the file holds its data."""
    if (attr := constant_attr(value)) is None:
        return None
    try:
        return to_array(attr)
    except ValueError:
        return None


def data_of(op: Operation, name: str) -> Any:
    """The plain value of an enum, string or dimension-number property; None if it is absent."""
    return getattr(op.properties.get(name), "data", None)


def keyword_of(attr: Attribute | None, default: str = "") -> str:
    """The `add` of `#linalg.binary_fn<add>`, or the `LT` of `#stablehlo<... LT>`, in any class."""
    if attr is None:
        return default
    data = getattr(attr, "data", None)
    return re.findall(r"\w+", str(attr if data is None else data))[-1]


def pass_on_frontend_attributes(source: Operation, target: Operation) -> None:
    """To an op that does part of the work of `source`. Its own entries win."""
    if isinstance(given := source.attributes.get(FRONTEND_ATTRIBUTES), DictionaryAttr):
        own = target.attributes.get(FRONTEND_ATTRIBUTES)
        entries = own.data if isinstance(own, DictionaryAttr) else {}
        target.attributes[FRONTEND_ATTRIBUTES] = DictionaryAttr({**given.data, **entries})
