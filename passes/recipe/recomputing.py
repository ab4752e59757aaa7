"""Saving less for the backward pass, which computes the rest again."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation

from mesh_dialect.analysis.calls import callee_of, callees_first, reachable_ops
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.descriptions.movement import Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.passes.recipe.building import ProgramBuilder, inline_where, is_in_stablehlo
from mesh_dialect.passes.recipe.rows import is_scan
from mesh_dialect.passes.recipe.saving import Arithmetic
from mesh_dialect.passes.recipe.scans import recompute_between
from mesh_dialect.passes.recipe.segments import recompute_within
from mesh_dialect.passes.support.carries import without_unchanged_carries
from mesh_dialect.solver.call_graph import CallGraph


def _takes_rows(call: Operation) -> bool:
    callee = callee_of(call)
    assert callee is not None
    return any(isinstance(describe(op), Slice | Update) for op in reachable_ops(callee))


class _Recomputer:
    def __init__(self, function: FuncOp, is_selective: bool) -> None:
        self.build = ProgramBuilder(Block(), is_in_stablehlo(function))
        self.arithmetic = Arithmetic()
        self.is_selective = is_selective
        self.has_changed = False

    def visit(self, block: Block) -> None:
        """A call that multiplies may hold a whole layer, or a loop over layers, so it is opened."""
        inline_where(block, lambda call: bool(self.arithmetic.flops(call)))
        scans = []
        for op in ops_of(block):
            if is_loop(op) and self.arithmetic.flops(op):
                body = op.regions[-1].block
                inline_where(
                    body, lambda call: bool(self.arithmetic.flops(call)) or _takes_rows(call)
                )
                scans += [without_unchanged_carries(op)] if is_scan(op) else []
        paired = self._pair(scans)
        for op in ops_of(block):
            # Such as the user's own loop over microbatches, which has both passes in its body.
            if is_loop(op) and op not in paired and self.arithmetic.flops(op):
                self.visit(op.regions[-1].block)
        self.has_changed |= recompute_within(block, self.build, self.arithmetic, self.is_selective)

    def _pair(self, scans: list[Operation]) -> set[Operation]:
        """Returns the loops that hand values to a later one, and those that get them."""
        paired = set()
        for number, forward in enumerate(scans):
            has_readers = False
            for backward in scans[number + 1 :]:
                users = (use.operation for result in forward.results for use in result.uses)
                if not any(user.parent_op() is backward for user in users):
                    continue
                has_readers = True
                paired.add(backward)
                old = forward
                arguments = self.build, self.arithmetic, self.is_selective
                forward = recompute_between(forward, backward, *arguments)
                self.has_changed |= forward is not old
            paired.update([forward] if has_readers else [])
        return paired


def recompute(function: FuncOp, is_selective: bool) -> bool:
    """Returns whether anything runs again. It may inline calls either way."""
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    callees = callees_first(function)[:-1]
    calls = CallGraph(module)
    ops = reachable_ops(function)
    is_manual = any(op.name.startswith("mesh.") and not isinstance(op, ShardOp) for op in ops)
    if is_manual or len(function.body.blocks) != 1 or any(map(calls.is_recursive, callees)):
        return False
    recomputer = _Recomputer(function, is_selective)
    recomputer.visit(function.body.block)
    return recomputer.has_changed
