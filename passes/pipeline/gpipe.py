"""GPipe: a loop for all forward passes, then one for all backward passes.

What a later loop reads is stacked, with a row for each microbatch, by the tasks themselves.
"""

from collections.abc import Sequence

from xdsl.dialects import scf, tensor
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.ir.tasks import task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, tensor_type
from mesh_dialect.passes.pipeline.loops import append_loop, carries_of, end_of
from mesh_dialect.passes.pipeline.outlining import absorb, call_new_task, task_of
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape

_Extras = dict[CallOp, tuple[TensorBuilder, TensorBuilder]]
"""The ops that each call is to run first and last."""


def _mesh_of(op: Operation) -> str:
    """Where its operands are."""
    return op.source.mesh if isinstance(op, TransferOp) else task_mesh(task_of(op)) or ""


def _store(build: TensorBuilder, value: SSAValue, stack: SSAValue, trip: SSAValue) -> SSAValue:
    if is_tensor(value):
        row = build.reshape(value, [1, *static_shape(value)])
    else:
        type_ = tensor_type((1,), value.type)
        row = build.value(tensor.FromElementsOp.create(operands=[value], result_types=[type_]))
    return build.insert(row, stack, {0: trip})


def _load(build: TensorBuilder, like: SSAValue, stack: SSAValue, trip: SSAValue) -> SSAValue:
    if not is_tensor(like):
        return build.element(stack, [trip])
    return build.reshape(build.slice(stack, {0: (trip, 1)}), static_shape(like))


class _Phases:
    def __init__(
        self, driver: FuncOp, loop: scf.ForOp, trips: int, phases: dict[CallOp, int]
    ) -> None:
        self.driver, self.loop, self.trips = driver, loop, trips
        *self.ops, end = loop.body.block.ops
        self.carries = carries_of(loop)
        self.phase: dict[SSAValue | Operation, int] = {**phases}  # pyright: ignore[reportAttributeAccessIssue]
        self.mesh: dict[SSAValue, str] = {}
        self._place_transfers(end)
        for op in self.ops:
            self.phase.update(dict.fromkeys(op.results, self.phase[op]))
            self.mesh.update(dict.fromkeys(op.operands, _mesh_of(op)))
        self.phase.update((c.argument, self.phase[c.yielded]) for c in self.carries)
        self.stored = {
            value: None
            for op in self.ops
            for value in op.operands
            if self.phase.get(value, self.phase[op]) < self.phase[op]
        }
        self.stacks: dict[SSAValue, SSAValue] = {}
        self.results: dict[SSAValue, SSAValue] = {}

    def _place_transfers(self, end: Operation) -> None:
        """Each goes with its first reader, since storing the value would make the receiver wait."""
        last = max(self.phase.values())
        for op in reversed(self.ops):
            if isinstance(op, TransferOp):
                users = [use.operation for use in op.result.uses if use.operation is not end]
                self.phase[op] = min((self.phase[user] for user in users), default=last)
        for carry in self.carries:
            readers = [u.operation for u in carry.argument.uses if u.operation is not end]
            value, first = carry.yielded, min((self.phase[op] for op in readers), default=last)
            while isinstance(op := value.owner, TransferOp) and op in self.phase:
                value, self.phase[op] = op.input, min(self.phase[op], first)

    def _builder(self) -> TensorBuilder:
        build = TensorBuilder(Block())
        build.location = self.loop.location
        return build

    def _stack_type(self, value: SSAValue) -> Attribute:
        return tensor_type((self.trips, *shape_of(value)), element_of(value))

    def _run_in(self, call: CallOp, before: Block, after: Block) -> None:
        ops = list(before.ops), list(after.ops)
        Rewriter.inline_block(before, InsertPoint.before(call))
        Rewriter.inline_block(after, InsertPoint.after(call))
        absorb(call, *ops)

    def write(self) -> None:
        for phase in sorted({self.phase[op] for op in self.ops}):
            self._write_loop(phase)
        Rewriter.replace_op(self.loop, [], [self.results[c.result] for c in self.carries])

    def _write_loop(self, phase: int) -> None:
        carries = [carry for carry in self.carries if self.phase[carry.argument] == phase]
        stored = [value for value in self.stored if self.phase[value] == phase]
        carried = [carry.argument for carry in carries]
        body = Block(arg_types=[INDEX, *(v.type for v in carried), *map(self._stack_type, stored)])
        values: dict[SSAValue, SSAValue] = dict(
            zip((self.loop.body.block.args[0], *carried), body.args, strict=False)
        )
        body.add_op(end := scf.YieldOp())
        allocations = {mesh: self._builder() for mesh in dict.fromkeys(map(self.mesh.get, stored))}
        empty = [
            allocations[self.mesh[value]].empty(
                [self.trips, *static_shape(value)], element_of(value)
            )
            for value in stored
        ]
        outside = self._builder()
        new = append_loop(outside, range(self.trips), [*(c.initial for c in carries), *empty], body)
        Rewriter.inline_block(outside.block, InsertPoint.before(self.loop))
        for mesh, build in allocations.items():
            self._run_in(
                call_new_task(self.driver, mesh or "", "allocate", new), Block(), build.block
            )
        extras: _Extras = {}
        for op in (op for op in self.ops if self.phase[op] == phase):
            self._copy(op, values, body, extras)
        filled = []
        for value, stack in zip(stored, body.args[1 + len(carries) :], strict=True):
            host = self._host(values[value], self.mesh[value], end, extras)
            filled.append(_store(extras[host][1], values[value], stack, body.args[0]))
        end.operands = [*(values[carry.yielded] for carry in carries), *filled]
        for call, (before, after) in extras.items():
            self._run_in(call, before.block, after.block)
        self.results.update(zip((carry.result for carry in carries), new.results, strict=False))
        self.stacks.update(zip(stored, new.results[len(carries) :], strict=True))

    def _copy(
        self, op: Operation, values: dict[SSAValue, SSAValue], body: Block, extras: _Extras
    ) -> None:
        loads, end = self._builder(), end_of(body)
        body.insert_op_before(copy := op.clone(values), end)
        loaded = {
            value: _load(loads, value, self.stacks[value], body.args[0])
            for value in dict.fromkeys(op.operands)
            if value in self.stacks
        }
        copy.operands = [loaded.get(value, value) for value in copy.operands]
        if isinstance(copy, CallOp):
            extras[copy] = loads, self._builder()
        elif loaded:
            call = call_new_task(self.driver, _mesh_of(op), "load", copy)
            extras[call] = loads, self._builder()

    def _host(self, value: SSAValue, mesh: str, end: Operation, extras: _Extras) -> CallOp:
        """The call that stores `value`: the one that makes it, or else one that reads it."""
        near: Sequence[object] = [value.owner, *(use.operation for use in value.uses)]
        if (host := next((call for call in extras if call in near), None)) is None:
            host = call_new_task(self.driver, mesh, "store", end)
            extras[host] = self._builder(), self._builder()
        return host


def split_into_phases(
    driver: FuncOp, loop: scf.ForOp, trips: int, phases: dict[CallOp, int]
) -> None:
    _Phases(driver, loop, trips, phases).write()
