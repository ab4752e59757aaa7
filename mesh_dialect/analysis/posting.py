"""Which collectives a back end posts where they stand, and waits for at their first reader."""

from xdsl.ir import Operation

from mesh_dialect.descriptions.movement import Movement, Reshape
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir import collectives
from mesh_dialect.ir.types import is_tensor

_WITHOUT_A_ROOT = (
    collectives.AllGatherOp,
    collectives.AllReduceOp,
    collectives.AllToAllOp,
    collectives.CollectivePermuteOp,
    collectives.ReduceScatterOp,
    collectives.ShiftOp,
)


def until_first_reader(op: Operation) -> list[Operation]:
    """The ops after `op`, of which the last is the first to read it. Nothing if none does."""
    assert op.parent is not None
    readers = {op.parent.find_ancestor_op_in_block(use.operation) for use in op.results[0].uses}
    ops = []
    while readers and op not in readers and op.next_op is not None:
        op = op.next_op
        ops.append(op)
    return ops


def is_work(op: Operation) -> bool:
    has_tensors = bool(op.regions) or any(map(is_tensor, op.operands))
    return has_tensors and not isinstance(describe(op), Movement | Reshape)


def has_work_to_hide_behind(op: Operation) -> bool:
    """Otherwise a blocking call is quicker, since MPI tunes those better."""
    return isinstance(op, _WITHOUT_A_ROOT) and any(map(is_work, until_first_reader(op)[:-1]))
