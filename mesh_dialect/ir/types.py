"""Between xDSL's tensor types and plain shapes."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import cast

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.ir import Attribute, OpResult, SSAValue

from mesh_dialect.sharding.mesh import Shape

STENCIL_TYPES = ("stencil.field", "stencil.temp")
"""By name, since their dialect is loaded only for programs that use it."""


def from_sentinels(sizes: Iterable[int]) -> Shape:
    return tuple(None if size == DYNAMIC_INDEX else size for size in sizes)


def to_sentinels(shape: Iterable[int | None]) -> list[int]:
    return [DYNAMIC_INDEX if size is None else size for size in shape]


def is_tensor(value: SSAValue) -> bool:
    return type(value.type) is TensorType


def is_buffer(value: SSAValue) -> bool:
    return isinstance(value.type, MemRefType)


def as_tensor_type(type_: Attribute) -> Attribute:
    """For a ranked memref, a field or a temp, the type of its contents. Others stay as they are."""
    if isinstance(type_, MemRefType) or type_.name in STENCIL_TYPES:
        shaped = cast(MemRefType, type_)
        return TensorType(shaped.element_type, shaped.get_shape())
    return type_


def _type_of(value: SSAValue | Attribute) -> Attribute:
    # `isinstance` is slow for xDSL's abstract classes, unless the class is the object's own.
    return value.type if isinstance(value, (OpResult, SSAValue)) else value


def shape_of(value: SSAValue | Attribute) -> Shape:
    """The shape of a ranked tensor, and () for anything else."""
    type_ = _type_of(value)
    if type(type_) is not TensorType:
        return ()
    known = vars(type_)  # A type never changes, and xDSL unpacks its sizes slowly.
    if "_mesh_shape" not in known:
        known["_mesh_shape"] = from_sentinels(type_.get_shape())
    return known["_mesh_shape"]


def element_of(value: SSAValue | Attribute) -> Attribute:
    """The element type of a ranked tensor, and any other type itself."""
    type_ = _type_of(value)
    return cast(TensorType, type_).element_type if type(type_) is TensorType else type_


@lru_cache(maxsize=4096)
def tensor_type(shape: Shape, element: Attribute) -> TensorType:
    return TensorType(element, to_sentinels(shape))


def with_shape(type_: Attribute, shape: Shape) -> Attribute:
    """A tensor type like `type_`, of another shape. Other types stay as they are."""
    if not isinstance(type_, TensorType) or shape_of(type_) == shape:
        return type_
    plain = tensor_type(shape, element_of(type_))
    if type_.encoding == plain.encoding:
        return plain
    return TensorType(plain.element_type, plain.shape, type_.encoding)


def known_product(sizes: Iterable[int | None]) -> int:
    return math.prod(size for size in sizes if size is not None)


def is_dynamic(values: Iterable[SSAValue]) -> bool:
    return any(None in shape_of(value) for value in values)
