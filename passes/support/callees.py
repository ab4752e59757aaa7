"""Editing solved functions in place. A callee is copied for each way in which it is split."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp

from mesh_dialect.analysis.calls import defined_functions, is_private, symbols_used_by
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.solver.graph import Frame
from mesh_dialect.solver.placing import CallKinds
from mesh_dialect.solver.solution import Solution


class _Copy(NamedTuple):
    original: FuncOp
    frame: Frame
    calls: list[CallOp]


class _Callees:
    """The copies that one root needs, callees first."""

    def __init__(self, solution: Solution) -> None:
        self.copies: dict[int, _Copy] = {}
        self._kinds = CallKinds(solution.assignment)
        self._copy_callees(solution.problem.graph.root)

    def _copy_callees(self, caller: Frame) -> None:
        for call, frame in caller.callees.items():
            assert isinstance(call, CallOp)
            if (key := self._kinds.of(frame)) not in self.copies:
                self._copy_callees(clone := frame.cloned())
                self.copies[key] = _Copy(frame.function, clone, [])
            self.copies[key].calls.append(call)


def edit_functions(
    module: ModuleOp,
    solutions: Sequence[Solution],
    edit: Callable[[Solution, Frame], None],
) -> None:
    """The copies of callees take the place of those that nothing else needs."""
    # All copies come first, since a root may be another's callee.
    copies = {solution: list(_Callees(solution).copies.values()) for solution in solutions}
    roots = {solution.problem.graph.root.function for solution in solutions}
    _install(module, [copy for own in copies.values() for copy in own], roots)
    for solution, own in copies.items():
        for frame in (solution.problem.graph.root, *(copy.frame for copy in own)):
            edit(solution, frame)


def _install(module: ModuleOp, copies: list[_Copy], roots: set[FuncOp]) -> None:
    block, functions = module.body.block, defined_functions(module)
    replaced = {copy.original for copy in copies if is_private(copy.original)} - roots
    staying = [op for op in module.ops if op not in replaced]
    staying += [copy.frame.function for copy in copies]
    relinked = {call for copy in copies for call in copy.calls}
    for op in staying if replaced else ():  # It grows: what a kept function calls is kept too.
        for name in symbols_used_by(op, relinked):
            if (function := functions.get(name)) is not None and function in replaced:
                replaced.remove(function)
                staying.append(function)
    taken = symbol_names(module) - {function.sym_name.data for function in replaced}
    for original, frame, calls in copies:
        taken.add(name := unused_name(original.sym_name.data, taken))
        frame.function.sym_name = StringAttr(name)
        frame.function.sym_visibility = StringAttr("private")
        block.insert_op_before(frame.function, original)
        for call in calls:
            call.callee = SymbolRefAttr(name)
    for original in replaced:
        block.detach_op(original)
