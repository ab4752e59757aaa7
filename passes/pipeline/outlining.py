"""Moving ops from a driver into its tasks."""

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects.builtin import LocationAttr, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.tasks import mark_task
from mesh_dialect.passes.pipeline.loops import builder_at, end_of
from mesh_dialect.passes.support.inlining import inline_call


def private_function(name: str, body: Block, location: LocationAttr) -> FuncOp:
    types = body.arg_types, end_of(body).operand_types
    function = FuncOp(name, types, Region(body), "private")
    function.location = location
    return function


def annotated_like(model: ShardOp, value: SSAValue, for_users: bool) -> ShardOp:
    op = ShardOp(value, model.placement, for_users)
    op.shard = model.shard
    op.location = model.location
    op.attributes.update(model.attributes)
    op.result.name_hint = model.result.name_hint
    return op


def task_of(call: Operation) -> FuncOp:
    task = callee_of(call)
    assert task is not None
    return task


def count_calls(neighbour: FuncOp) -> Counter[FuncOp]:
    """Of each function in the same module."""
    return Counter(filter(None, map(callee_of, all_ops(neighbour.parent_op() or neighbour))))


def copy_task(call: CallOp) -> None:
    """Gives the call a task of its own."""
    task = task_of(call)
    module = task.parent_op()
    assert module is not None
    copy = task.clone()
    copy.sym_name = StringAttr(unused_name(task.sym_name.data, symbol_names(module)))
    copy.sym_visibility = StringAttr("private")
    Rewriter.insert_op(copy, InsertPoint.after(task))
    call.callee = SymbolRefAttr(copy.sym_name)


def call_new_task(driver: FuncOp, mesh: str, purpose: str, following: Operation) -> CallOp:
    """Inserts the call of a task that does nothing yet."""
    module = driver.parent_op()
    assert module is not None
    name = unused_name(f"{driver.sym_name.data}_{mesh}_{purpose}", symbol_names(module))
    task = private_function(name, Block([ReturnOp()]), driver.location)
    mark_task(task, mesh)
    Rewriter.insert_op(task, InsertPoint.before(driver))
    Rewriter.insert_op(call := CallOp(name, [], []), InsertPoint.before(following))
    call.location = driver.location
    return call


def bypass_if_idle(call: CallOp) -> None:
    """A reshard between two spellings of one sharding leaves a task that only returns arguments."""
    body = task_of(call).body.block
    if body.first_op is body.last_op:
        given = dict(zip(body.args, call.operands, strict=True))
        task, results = task_of(call), [given[value] for value in end_of(body).operands]  # pyright: ignore[reportArgumentType]
        Rewriter.replace_op(call, [], results)
        Rewriter.erase_op(task)


def absorb(
    call: CallOp, before: Sequence[Operation], after: Sequence[Operation]
) -> tuple[CallOp, list[SSAValue]]:
    """The task, which nothing else may call, takes over these ops.

    Returns the new call, and the values that its results replace.
    """
    task = task_of(call)
    ops = [*before, call, *after]
    inside = set(ops)
    inputs = [*dict.fromkeys(v for op in ops for v in op.operands if v.owner not in inside)]
    outputs: list[SSAValue] = [
        value
        for op in ops
        for value in op.results
        if any(use.operation not in inside for use in value.uses)
    ]
    new = CallOp(call.callee, inputs, [value.type for value in outputs])
    new.location = call.location
    Rewriter.insert_op(new, InsertPoint.before(call))
    body = Block(arg_types=[value.type for value in inputs])
    arguments = dict(zip(inputs, body.args, strict=True))
    for old, own in (*arguments.items(), *zip(outputs, new.results, strict=True)):
        own.name_hint = old.name_hint
    for old, own in zip(outputs, new.results, strict=True):
        old.replace_uses_with_if(own, lambda use: use.operation not in inside)
    for op in ops:
        op.detach()
        op.operands = [arguments.get(value, value) for value in op.operands]
        body.add_op(op)
    builder_at(call.location, body).add(ReturnOp(*outputs))
    inline_call(call, task.body.detach_block(task.body.block))
    task.body.add_block(body)
    task.update_function_type()
    return new, outputs
