"""Which loops form one nest, and which op finishes a reduction that a loop has split."""

from math import isnan

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult

from mesh_dialect.descriptions.elementwise.description import neutral_element
from mesh_dialect.descriptions.registry import scalar_function
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import structured
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.rules.linalg.body import combiner


def inner_loop(loop: scf.ForOp) -> scf.ForOp | None:
    """The loop to which `loop` only hands on what it carries, so that the two are one nest."""
    carried = loop.body.block.args[1:]
    returned = tuple(terminator_of(loop.body).operands)
    inner = returned[0].owner
    if not isinstance(inner, scf.ForOp) or inner.parent is not loop.body.block:
        return None
    is_perfect = tuple(inner.iter_args) == carried and tuple(inner.results) == returned
    return inner if is_perfect and all(v.has_one_use() for v in (*carried, *returned)) else None


def merge_of(loop: scf.ForOp) -> Operation | None:
    """The `linalg.reduce` that combines the loop's lanes, if those start out neutral."""
    merge = loop.results[0].get_user_of_unique_use() if len(loop.results) == 1 else None
    if merge is None or merge.name != "linalg.reduce" or merge.parent is not loop.parent:
        return None
    if len(merge.results) != 1 or merge.operands[0] is not loop.results[0]:
        return None
    joining = combiner(structured(merge), 0, [0])
    scalar = scalar_function(joining) if joining else None
    if scalar is None or not scalar.function.combiner or len(merge.regions[0].ops) != 2:
        return None
    start = loop.iter_args[0]
    is_fill = isinstance(start, OpResult) and start.op.name == "linalg.fill"
    given = constant_number(start.owner.operands[0] if is_fill else start)  # pyright: ignore
    if scalar.signedness == "unsigned" or not isinstance(given, int | float):
        return None
    neutral = neutral_element(scalar.function, scalar.result)
    return merge if given == neutral or (isnan(given) and isnan(neutral)) else None
