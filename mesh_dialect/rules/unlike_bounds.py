"""The gap of a slice that takes points from a stencil's field to one with far other bounds.

Each field is cut into equal tiles, so most of those points change devices.
"""

from xdsl.dialects.builtin import DenseArrayBase
from xdsl.ir import Operation

from mesh_dialect.rules.rule import Rule

UNLIKE_BOUNDS = "mesh.unlike_bounds"
"""On the slice: the dimensions along which the bounds differ."""

_CAUSE = (
    "the stencil's fields have very different bounds there, so their tiles hold different points; "
    "give them the same bounds"
)


def with_unlike_bounds(rule: Rule, op: Operation, port: int) -> Rule:
    """`port` is where `rule` has the operand of `op`."""
    mark = op.attributes.get(UNLIKE_BOUNDS)
    if not isinstance(mark, DenseArrayBase):
        return rule
    dimensions = (d for d in range(len(rule.operands[port])) if d in mark.get_values())
    return rule.with_gaps(_CAUSE, port, dimensions)
