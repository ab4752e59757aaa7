"""Editing solved functions in place. A callee is copied for each way in which it is split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.analysis.calls import defined_functions, is_private
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import symbol_names, symbols_used_by, unused_name
from mesh_dialect.solver.graph import Frame, Node
from mesh_dialect.solver.instances import Instance
from mesh_dialect.solver.search import Solution


class FunctionEditor(ABC):
    """Visits one call's function in program order. Subclasses say what becomes of its tensors."""

    def __init__(self, solution: Solution, frame: Frame) -> None:
        self.solution, self.assignment, self.frame = solution, solution.assignment, frame
        self._following: dict[Block, Operation] = {}

    @abstractmethod
    def define(self, value: SSAValue, block: Block) -> None:
        """The tensor `value` has just come into being."""

    @abstractmethod
    def use(self, value: SSAValue, node: Node, port: int, user: Operation) -> SSAValue:
        """The tensor `value` as that port of `node` wants it."""

    @abstractmethod
    def edit_annotation(self, op: ShardOp, node: Node) -> None: ...

    @abstractmethod
    def edit_op(self, op: Operation, instance: Instance, node: Node | None) -> None:
        """An op on tensors. One that computes a constant has no node."""

    def edit(self) -> None:
        self._edit_block(self.frame.function.body.block)

    def insert(self, op: Operation, block: Block) -> None:
        """Behind all that has been visited of `block`."""
        block.insert_op_before(op, self._following[block])

    def _edit_block(self, block: Block) -> None:
        frame, ops = self.frame, ops_of(block)
        defined: Sequence[SSAValue] = block.args
        for op in ops:
            self._following[block] = op
            for value in defined:
                if value in frame.values:
                    self.define(value, block)
            defined = op.results
            if type(op) is ShardOp:
                self.edit_annotation(op, frame.nodes[op])
                defined = ()
            elif (instance := frame.instances.get(op)) is not None:
                self.edit_op(op, instance, frame.nodes.get(op))
            else:
                for i, value in enumerate(op.operands):
                    if (op, i) in frame.uses:
                        op.operands[i] = self.use(value, *frame.uses[op, i], op)
                for inner in (inner for region in op.regions for inner in region.blocks):
                    self._edit_block(inner)


class _Copy(NamedTuple):
    original: FuncOp
    frame: Frame
    calls: list[CallOp]


class _Callees:
    """The copies that one root needs, callees first."""

    def __init__(self, solution: Solution) -> None:
        self.assignment = solution.assignment
        self.copies: dict[int, _Copy] = {}
        self._keys: dict[int, int] = {}
        self._numbers: dict[object, int] = {}
        self._copy_callees(solution.problem.graph.root)

    def _key(self, frame: Frame) -> int:
        """Equal for two calls of a function exactly if they are split alike."""
        if id(frame) not in self._keys:
            producers = (value.producer for value in frame.values.values() if value.producer)
            nodes = (*producers, *frame.nodes.values(), *(node for node, _ in frame.uses.values()))
            choices = (self.assignment[node] for node in nodes)
            description = frame.function, *choices, *map(self._key, frame.callees.values())
            self._keys[id(frame)] = self._numbers.setdefault(description, len(self._numbers))
        return self._keys[id(frame)]

    def _copy_callees(self, caller: Frame) -> None:
        for call, frame in caller.callees.items():
            assert isinstance(call, CallOp)
            if (key := self._key(frame)) not in self.copies:
                self._copy_callees(clone := frame.cloned())
                self.copies[key] = _Copy(frame.function, clone, [])
            self.copies[key].calls.append(call)


def edit_functions(
    module: ModuleOp,
    solutions: Sequence[Solution],
    editor: Callable[[Solution, Frame], FunctionEditor],
) -> None:
    """The copies of callees take the place of those that nothing else needs."""
    # All copies come first, since a root may be another's callee.
    copies = {solution: list(_Callees(solution).copies.values()) for solution in solutions}
    roots = {solution.problem.graph.root.function for solution in solutions}
    _install(module, [copy for own in copies.values() for copy in own], roots)
    for solution, own in copies.items():
        for frame in (solution.problem.graph.root, *(copy.frame for copy in own)):
            editor(solution, frame).edit()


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
