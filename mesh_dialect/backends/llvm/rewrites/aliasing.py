"""Which tensors may share memory after bufferization, and which ops may change it.

An op that is not named here counts as sharing memory with all the tensors that it uses. The answers
hold only for ops that reach bufferization as they are: a fold can make any result an operand.
"""

from collections.abc import Callable, Iterable

from xdsl.dialects import bufferization, func, memref, tensor
from xdsl.dialects.builtin import ModuleOp, UnrankedMemRefType
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.descriptions.control import all_links_of, is_loop
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.types import is_buffer, is_tensor

_COMPUTING = frozenset(STRUCTURED_OPS)
_ALLOCATING = ("bufferization.alloc_tensor", "tensor.concat", "tensor.generate", "tensor.pad")


def computes_results(op: Operation) -> bool:
    """Whether `op` writes its results, so that none is a view of a tensor that is read later."""
    return op.name in _COMPUTING


def _tensors_used_by(op: Operation) -> list[SSAValue]:
    return list(filter(is_tensor, (*op.operands, *captured_values(op))))


def _reachable(start: SSAValue, step: Callable[[OpResult], Iterable[SSAValue]]) -> set[SSAValue]:
    found = {start}
    pending = [start]
    while pending:
        value = pending.pop()
        if isinstance(value, OpResult):
            new = set(step(value)) - found
            found |= new
            pending += new
    return found


def _reusable(result: OpResult) -> Iterable[SSAValue]:
    """The tensors whose memory `result` may view or take over."""
    op = result.op
    return structured(op).outputs if computes_results(op) else _tensors_used_by(op)


def _may_lie_in(piece: SSAValue, whole: SSAValue) -> bool:
    return not _reachable(piece, _reusable).isdisjoint(_reachable(whole, _reusable))


def _returned_operands(result: OpResult, callers: tuple[Operation, ...]) -> list[SSAValue] | None:
    """Those that a call may give back as `result`. None if we cannot look into the callee."""
    callee = callee_of(result.op)
    if callee is None or callee in callers or len(callee.body.blocks) > 1:
        return None
    end = callee.body.block.last_op
    assert end is not None
    origins = origins_of(end.operands[result.index], (*callers, callee))
    arguments = (value for value in origins if isinstance(value, BlockArgument))
    return [result.op.operands[value.index] for value in arguments if value in callee.args]


def _sources(result: OpResult, callers: tuple[Operation, ...]) -> Iterable[SSAValue]:
    op = result.op
    # Bufferization lets an op write into an operand only if nothing reads that later.
    is_writer = computes_results(op) or is_loop(op) or isinstance(op, tensor.InsertOp)
    if is_writer or op.name in _ALLOCATING:
        return []
    if isinstance(op, tensor.InsertSliceOp):  # A piece may be computed where it is inserted.
        return [op.source] if _may_lie_in(op.source, op.dest) else []
    if links := all_links_of(op):
        return [end.operands[place] for end, place in links[result.index].sources]
    if (operands := _returned_operands(result, callers)) is not None:
        return operands
    return [*_tensors_used_by(op), *filter(is_tensor, op.results)]


def origins_of(value: SSAValue, callers: tuple[Operation, ...] = ()) -> set[SSAValue]:
    """`value`, and the tensors that it may be a view of.

    The results of a loop or of a function count as distinct, which `separate_results` ensures.
    """
    return _reachable(value, lambda result: _sources(result, callers))


def _is_unseen(buffer: SSAValue, op: Operation) -> bool:
    """Whether `buffer` is so new that no tensor from before `op` can stand for it."""
    allocation = buffer.owner
    if not isinstance(allocation, memref.AllocOp | memref.AllocaOp):
        return False
    if op.is_ancestor(allocation):
        return True
    block = op.parent
    if block is None or allocation.parent is not block:
        return False
    users = {block.find_ancestor_op_in_block(use.operation) for use in buffer.uses}
    earlier = allocation.next_op
    while earlier is not None and earlier is not op:
        if earlier in users and any(_may_hand_on(inner, buffer) for inner in earlier.walk()):
            return False
        earlier = earlier.next_op
    return True


def _may_hand_on(op: Operation, buffer: SSAValue) -> bool:
    is_stored = isinstance(op, memref.StoreOp) and op.value is buffer
    return is_stored or any(is_tensor(value) or _is_memory(value) for value in op.results)


def _is_memory(value: SSAValue) -> bool:
    return is_buffer(value) or isinstance(value.type, UnrankedMemRefType)


def _is_read_only(buffer: SSAValue) -> bool:
    op = buffer.owner
    return isinstance(op, bufferization.ToBufferOp) and "read_only" in op.properties


class BufferWrites:
    """Finds the ops that may write to a buffer that an earlier tensor stands for.

    No read of a tensor may move past one: bufferization does not see that conflict.
    """

    def __init__(self, module: ModuleOp) -> None:
        globals_ = (op for op in module.walk() if isinstance(op, memref.GlobalOp))
        self._has_variables = any("constant" not in op.properties for op in globals_)

    def may_write(self, op: Operation) -> bool:
        for inner in op.walk():
            if isinstance(inner, bufferization.ToTensorOp) and not inner.writable:
                continue
            if self._has_variables and isinstance(inner, func.CallOp):
                return True
            for buffer in filter(_is_memory, inner.operands):
                if not _is_read_only(buffer) and not _is_unseen(buffer, op):
                    return True
        return False

    def may_move(self, reader: Operation, place: Operation) -> bool:
        """Whether what `reader` reads is unchanged at the later `place`, in any trip of a loop."""
        block = reader.parent
        last = block and block.find_ancestor_op_in_block(place)
        op: Operation | None = reader
        while op is not None and not self.may_write(op):
            if op is last:
                return True
            op = op.next_op
        return False
