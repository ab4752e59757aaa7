"""Turns a function on buffers into one on tensors, marked as `ir/buffer_marks.py` describes."""

from collections.abc import Collection
from dataclasses import replace

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FunctionType,
    IntegerAttr,
    ModuleOp,
    i32,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.analysis.calls import (
    callee_of,
    callees_first,
    calls_in,
    defined_functions,
    is_private,
)
from mesh_dialect.analysis.dead_code import erase_unused, is_removable
from mesh_dialect.analysis.donation import ALIASED
from mesh_dialect.diagnostics import MeshError, position_of, warn
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.blocks import HALO_SIZES, OFFSETS
from mesh_dialect.ir.buffer_marks import BUFFER, CONTENTS_OF
from mesh_dialect.ir.interface import read_interface, write_interface
from mesh_dialect.ir.shard_op import ShardOp, unannotated
from mesh_dialect.ir.types import is_buffer
from mesh_dialect.passes.buffers.backed_tensors import reach_buffers_directly
from mesh_dialect.passes.buffers.escapes import COMPUTING, Escapes
from mesh_dialect.passes.buffers.handles import Handle, annotation_like, buffers_of, whole
from mesh_dialect.passes.buffers.promotion import Promoter
from mesh_dialect.passes.stencil import has_stencils
from mesh_dialect.passes.support.inlining import inline_call, may_inline
from mesh_dialect.passes.support.unreached import erase_unreached
from mesh_dialect.solver.annotations import producer_claim

Entries = list[dict[str, Attribute]]


def entries_of(attributes: ArrayAttr[DictionaryAttr] | None, count: int) -> Entries:
    return [dict(entry.data) for entry in attributes] if attributes else [{} for _ in range(count)]


def set_signature(function: FuncOp, arguments: Entries, results: Entries) -> None:
    """From the function's body, with these attributes."""
    returned = terminator_of(function.body).operand_types
    function.function_type = FunctionType.from_lists(function.body.block.arg_types, returned)
    function.arg_attrs = ArrayAttr(map(DictionaryAttr, arguments)) if any(arguments) else None
    function.res_attrs = ArrayAttr(map(DictionaryAttr, results)) if any(results) else None


def promote_buffers(module: ModuleOp, functions: Collection[FuncOp], quiet: bool = False) -> None:
    """In `functions`, which include their callees. `quiet` is for a caller that splits nothing."""
    if has_stencils(functions):
        from mesh_dialect.passes.stencil.lowering import lower_stencils

        lower_stencils(functions)
    inlined = _inline_calls_on_buffers(functions)
    unused = set(filter(is_private, inlined))
    erase_unreached(module, unused.__contains__)
    remaining = defined_functions(module).values()
    called = {callee_of(call) for function in remaining for call in calls_in(function)}
    for function in functions:
        if function.parent is not None:
            _promote(function, function not in called and len(function.body.blocks) == 1, quiet)
    erase_unreached(module, _is_private_constant)


def _is_private_constant(op: Operation) -> bool:
    return op.name == "memref.global" and "constant" in op.properties and is_private(op)  # pyright: ignore


def _inline_calls_on_buffers(functions: Collection[FuncOp]) -> set[FuncOp]:
    """Only the caller knows which of a callee's buffers alias. Returns the callees."""
    seen: set[FuncOp] = set()
    inlined: set[FuncOp] = set()
    for entry in functions:
        for function in callees_first(entry, seen):
            for call in calls_in(function):
                callee = callee_of(call)
                has_buffers = any(map(is_buffer, (*call.operands, *call.results)))
                if callee and callee in seen and has_buffers and may_inline(call):
                    inline_call(call)
                    inlined.add(callee)
            seen.add(function)
    return inlined


def _report_escapes(found: Escapes, quiet: bool) -> None:
    reported = set()
    for op, buffer in found.ops.items():
        if (obstacle := found.obstacle(buffer)) is None:
            continue
        position = position_of(obstacle)
        line = f" in line {position.line}" if position else ""
        cause = f"it may have an alias through the {obstacle.name}{line}"
        if isinstance(op, ShardOp):
            raise MeshError(f"cannot shard this buffer: {cause}", op)
        is_work = op.name in COMPUTING or op.name.startswith("bufferization.")
        if is_work and not quiet and obstacle not in reported:
            reported.add(obstacle)
            warn(f"every device holds the whole buffer of this {op.name}: {cause}", op)


def _promote(function: FuncOp, may_change_signature: bool, quiet: bool) -> None:
    reach_buffers_directly(function)
    found = Escapes(function, may_change_signature)
    _report_escapes(found, quiet)
    promoter = Promoter(found)
    if len(function.body.blocks) != 1:
        return
    interface = read_interface(function)
    block = function.body.block
    end = terminator_of(function.body)
    arguments = entries_of(function.arg_attrs, len(block.args))
    results = entries_of(function.res_attrs, len(end.operands))
    given: dict[Handle, tuple[int, SSAValue]] = {}
    for number, old in enumerate(block.args):
        if found.is_promoted(old):
            arguments[number][BUFFER] = old.type
            new = promoter.replace_argument(old)
            given[promoter.handles[old]] = number, new
    promoter.rewrite_block(block)

    promoter.start_at(end)
    returned = [promoter.read(value) for value in end.operands]
    for entry, value in zip(results, end.operands, strict=True):
        if (handle := promoter.handles.get(value)) is None:
            continue
        entry[BUFFER] = value.type
        if whole(handle) in given:
            entry[CONTENTS_OF] = IntegerAttr(given[whole(handle)][0], i64)
        elif not quiet and buffers_of(handle) & given.keys():
            warn("this returns a copy, where the original returns a view of an argument", end)
    written = []
    for buffer, (number, argument) in given.items():
        contents = promoter.memory.read(buffer)
        claim = producer_claim(argument)
        if claim is not None:
            arguments[number] |= _blocks_in(claim.attributes)
        if unannotated(contents) is not argument:
            arguments[number][ALIASED] = IntegerAttr(len(returned), i32)
            results.append({CONTENTS_OF: IntegerAttr(number, i64), **_blocks_in(arguments[number])})
            returned.append(_sharded_like(claim, contents, promoter))
            written.append(number)
    promoter.insert_before(end)
    end.operands = returned
    promoter.finish()
    erase_unused(all_ops(function), _is_spare_view)
    if any(BUFFER in entry for entry in arguments + results):
        set_signature(function, arguments, results)
    if interface and written:
        added = (interface.arguments[number] for number in written)
        write_interface(function, replace(interface, results=(*interface.results, *added)))


def _is_spare_view(op: Operation) -> bool:
    return op.name.startswith("tensor.") and is_removable(op)


def _blocks_in(attributes: dict[str, Attribute]) -> dict[str, Attribute]:
    return {key: attributes[key] for key in (HALO_SIZES, OFFSETS) if key in attributes}


def _sharded_like(claim: ShardOp | None, contents: SSAValue, promoter: Promoter) -> SSAValue:
    """What is written to a buffer must lie as the buffer does.

    Where an annotation leaves a choice, the tie between the argument and the result sees to that.
    """
    if claim is None:
        return contents
    if claim.open_dimensions:
        return unannotated(contents)
    owner = contents.owner
    if isinstance(owner, ShardOp) and owner.for_users and owner.placement == claim.placement:
        return contents
    return promoter.build.value(annotation_like(claim, contents, for_users=True))
