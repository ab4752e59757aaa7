"""Bytes of values. A `?` counts as 1, so the figures are then lower bounds."""

from xdsl.ir import SSAValue

from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.types import element_of, is_tensor, known_product, shape_of


def tensor_bytes(value: SSAValue) -> int:
    """0 for anything but a tensor."""
    if not is_tensor(value):
        return 0
    known = vars(value.type)  # A type never changes.
    if "_mesh_bytes" not in known:
        known["_mesh_bytes"] = known_product(shape_of(value)) * byte_size(element_of(value))
    return known["_mesh_bytes"]
