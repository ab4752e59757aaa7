"""What a later phase of a schedule reads is stacked, with a row for each microbatch.

GPipe keeps its activations in this way. The tasks themselves store and load the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.pipeline_stacks import empty_stack, load_row, store_row
from mesh_dialect.ir.tasks import task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.passes.pipeline.loops import end_of
from mesh_dialect.passes.pipeline.outlining import absorb, call_new_task, task_of
from mesh_dialect.passes.support.carries import with_carries
from mesh_dialect.rules.local.tensors import TensorBuilder


class _Additions(NamedTuple):
    """The ops that a task is to run first and last."""

    first: TensorBuilder
    last: TensorBuilder


def _mesh_of(op: Operation) -> str:
    """Where its operands are."""
    return op.source.mesh if isinstance(op, TransferOp) else task_mesh(task_of(op)) or ""


def _extend_task(call: CallOp, additions: _Additions) -> None:
    first = list(additions.first.block.ops)
    last = list(additions.last.block.ops)
    Rewriter.inline_block(additions.first.block, InsertPoint.before(call))
    Rewriter.inline_block(additions.last.block, InsertPoint.after(call))
    absorb(call, first, last)


class Stacks:
    def __init__(
        self,
        driver: FuncOp,
        loop: scf.ForOp,
        microbatches: int,
        read_later: Sequence[tuple[SSAValue, Operation]],
    ) -> None:
        """`read_later` has values of `loop`'s body, each with a reader in a later phase."""
        self._driver = driver
        self._location = loop.location
        self._microbatches = microbatches
        self._mesh = {value: _mesh_of(reader) for value, reader in read_later}
        self._filled: dict[SSAValue, SSAValue] = {}
        self._additions: dict[CallOp, _Additions] = {}

    def add_to(self, loop: scf.ForOp, copies: dict[SSAValue, SSAValue]) -> None:
        """`loop` is one phase, and `copies` has its value for each of the old body's that it makes.

        It comes to load the other values of the old body, and to store those that are read later.
        """
        if not self._mesh:
            return
        body = loop.body.block
        end = end_of(body)
        stored = [value for value in self._mesh if value in copies]
        empty = self._allocate(stored, loop)
        for op in list(body.ops)[:-1]:
            self._load_operands(op, body.args[0])
        for value, stack in zip(stored, empty, strict=True):
            host = self._host(copies[value], self._mesh[value], end)
            carried = body.insert_arg(stack.type, len(body.args))
            filled = store_row(self._additions[host].last, copies[value], carried, body.args[0])
            end.operands = [*end.operands, filled]
        count = len(loop.results)
        loop = with_carries(loop, range(count), empty)
        self._filled.update(zip(stored, loop.results[count:], strict=True))
        for call, additions in self._additions.items():
            _extend_task(call, additions)
        self._additions.clear()

    def _open(self, call: CallOp) -> _Additions:
        additions = _Additions(TensorBuilder(Block()), TensorBuilder(Block()))
        for build in additions:
            build.location = self._location
        self._additions[call] = additions
        return additions

    def _allocate(self, values: Sequence[SSAValue], loop: scf.ForOp) -> list[SSAValue]:
        builders = {
            mesh: self._open(call_new_task(self._driver, mesh, "allocate", loop)).last
            for mesh in dict.fromkeys(self._mesh[value] for value in values)
        }
        return [empty_stack(builders[self._mesh[v]], v, self._microbatches) for v in values]

    def _load_operands(self, op: Operation, microbatch: SSAValue) -> None:
        wanted = [value for value in dict.fromkeys(op.operands) if value in self._filled]
        if isinstance(op, CallOp):
            build = self._open(op).first
        elif wanted:
            build = self._open(call_new_task(self._driver, _mesh_of(op), "load", op)).first
        else:
            return
        loaded = {
            value: load_row(build, value, self._filled[value], microbatch) for value in wanted
        }
        op.operands = [loaded.get(value, value) for value in op.operands]

    def _host(self, value: SSAValue, mesh: str, end: Operation) -> CallOp:
        """The call that stores `value`: the one that makes it, or else one that reads it."""
        near: Sequence[object] = [value.owner, *(use.operation for use in value.uses)]
        host = next((call for call in self._additions if call in near), None)
        if host is None:
            host = call_new_task(self._driver, mesh, "store", end)
            self._open(host)
        return host
