"""Elements and bytes of values. A `?` counts as 1, so the figures are then lower bounds."""

import math
from collections.abc import Iterable

from xdsl.ir import SSAValue

from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.types import element_of, is_tensor, shape_of


def known_product(sizes: Iterable[int | None]) -> int:
    return math.prod(size for size in sizes if size is not None)


def tensor_bytes(value: SSAValue) -> int:
    """0 for anything but a tensor."""
    if not is_tensor(value):
        return 0
    return known_product(shape_of(value)) * byte_size(element_of(value))


def is_dynamic(values: Iterable[SSAValue]) -> bool:
    return any(None in shape_of(value) for value in values)
