"""Lets a collective run from where it stands to its first reader."""

from collections.abc import Iterable

from xdsl.dialects.func import CallOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.posting import has_work_to_hide_behind, is_work, until_first_reader
from mesh_dialect.descriptions.control import LOOPS
from mesh_dialect.ir.collectives import CollectivePermuteOp, ShiftOp
from mesh_dialect.ir.types import is_dynamic, known_product, shape_of
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_after
from mesh_dialect.passes.mesh_to_mpi.library import Library
from mesh_dialect.passes.mesh_to_mpi.messages import WAIT, Messages

_FEWEST_ELEMENTS_TO_POLL = 4096


def is_posted(op: Operation) -> bool:
    """A loop's halos always are: native code finds work for them in the interior of the grid."""
    around = op.parent_op()
    is_halo = isinstance(op, ShiftOp | CollectivePermuteOp) and around and around.name in LOOPS
    return bool(is_halo and op.results[0].uses) or has_work_to_hide_behind(op)


def is_wait(op: Operation | None) -> bool:
    return isinstance(op, CallOp) and op.callee.string_value().startswith(WAIT)


def poll_during(posted: Iterable[Operation], library: Library) -> None:
    """MPI moves data only within its calls, so one follows each large op."""
    meanwhile = dict.fromkeys(each for op in posted for each in until_first_reader(op)[:-1])
    for op in filter(is_work, meanwhile):
        values = [*op.operands, *op.results]
        size = max((known_product(shape_of(value)) for value in values), default=0)
        if size >= _FEWEST_ELEMENTS_TO_POLL or is_dynamic(values):
            with emitting_after(op) as build:
                Messages(build, library).poll()


def delay(first: Operation | None, end: Operation, reader: Operation) -> None:
    """Moves the ops from `first` up to `end` in front of `reader`."""
    while first is not None and first is not end:
        following = first.next_op
        first.detach()
        Rewriter.insert_op(first, InsertPoint.before(reader))
        first = following
