"""Writing a solved function anew. Each callee is written once for each way in which it is split."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from xdsl.dialects.builtin import FunctionType, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.analysis.calls import defined_functions, is_private
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import symbol_names, symbols_used_by, unused_name
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.solver import Solution
from mesh_dialect.passes.solver.graph import Frame, Node
from mesh_dialect.rules.control import Use


class FunctionWriter(ABC):
    """Copies the structure of one call's function. Subclasses say what becomes of its tensors."""

    def __init__(self, solution: Solution, frame: Frame, callees: "Specializations") -> None:
        self.solution, self.frame, self.callees = solution, frame, callees
        self.rewritten: dict[SSAValue, SSAValue] = {}
        """The new form of each value that has only one, as every scalar does."""
        self.blocks: dict[Block, Block] = {}

    @abstractmethod
    def type_of(self, value: SSAValue) -> Attribute: ...

    @abstractmethod
    def define(self, old: SSAValue, new: SSAValue) -> None:
        """`new` is the tensor `old` as its producer lays it out."""

    @abstractmethod
    def use(self, value: SSAValue, node: Node, port: int, user: Operation) -> SSAValue:
        """The tensor `value` as that port of `node` wants it."""

    @abstractmethod
    def write_annotation(self, op: ShardOp, node: Node) -> None: ...

    @abstractmethod
    def write_op(self, op: Operation, node: Node | None) -> None:
        """An op on tensors. It has no node if its result can be made from nothing."""

    @abstractmethod
    def for_callee(self, frame: Frame) -> "FunctionWriter": ...

    def block_of(self, op: Operation) -> Block:
        assert op.parent is not None
        return self.blocks[op.parent]

    def write(self) -> FuncOp:
        old = self.frame.function
        function = old.clone_without_regions()
        function.body.add_block(block := self._write_block(old.body.block))
        assert block.last_op is not None
        function.function_type = FunctionType.from_lists(
            block.arg_types, block.last_op.operand_types
        )
        return function

    def bind(self, old: SSAValue, new: SSAValue) -> None:
        new.name_hint = old.name_hint
        if is_tensor(old):
            self.define(old, new)
        else:
            self.rewritten[old] = new

    def _write_block(self, old: Block) -> Block:
        block = self.blocks[old] = Block(arg_types=map(self.type_of, old.args))
        for argument, new in zip(old.args, block.args, strict=True):
            new.location = argument.location
            self.bind(argument, new)
        recipes = self.solution.graph.recipes
        for op in old.ops:
            if isinstance(op, ShardOp):
                self.write_annotation(op, self.frame.nodes[op])
            elif op not in recipes:
                self._write_control(op)
            elif recipes[op] is None:
                block.add_op(op.clone(self.rewritten))
            else:
                self.write_op(op, self.frame.nodes.get(op))
        return block

    def operand(self, use: Use) -> SSAValue:
        value = use[0].operands[use[1]]
        return (
            self.use(value, *self.frame.uses[use], use[0])
            if is_tensor(value)
            else self.rewritten[value]
        )

    def _write_control(self, op: Operation) -> None:
        """Control flow, a call or a terminator. It is added after whatever its regions hoist."""
        operands = [self.operand((op, i)) for i in range(len(op.operands))]
        new = type(op).create(
            operands=operands,
            result_types=[*map(self.type_of, op.results)],
            properties=op.properties,
            attributes=op.attributes,
            regions=[Region([*map(self._write_block, region.blocks)]) for region in op.regions],
            location=op.location,
        )
        self.block_of(op).add_op(new)
        if isinstance(new, CallOp):
            self.callees.link(new, self.for_callee(self.frame.callees[op]))
        for old, result in zip(op.results, new.results, strict=True):
            self.bind(old, result)


class Specialized(NamedTuple):
    old: FuncOp
    new: FuncOp
    calls: list[CallOp]
    """Of `new`."""


class Specializations:
    """The callees written for one root."""

    def __init__(self) -> None:
        self.written: dict[int, Specialized] = {}
        self._keys: dict[int, int] = {}
        self._numbers: dict[object, int] = {}

    def _key(self, frame: Frame) -> int:
        if id(frame) not in self._keys:
            description = (
                frame.function,
                *(value.producer and value.producer.choice for value in frame.values.values()),
                *(node.choice for node in frame.nodes.values()),
                *(node.choice for node, _ in frame.uses.values()),
                *map(self._key, frame.callees.values()),
            )
            self._keys[id(frame)] = self._numbers.setdefault(description, len(self._numbers))
        return self._keys[id(frame)]

    def link(self, call: CallOp, writer: FunctionWriter) -> None:
        key = self._key(writer.frame)
        if key not in self.written:
            self.written[key] = Specialized(writer.frame.function, writer.write(), [])
        self.written[key].calls.append(call)


def install(module: ModuleOp, roots: dict[FuncOp, tuple[FuncOp, Specializations]]) -> None:
    """Puts the new functions in place of the old, and drops the callees that nothing needs now."""
    block, functions = module.body.block, defined_functions(module)
    written = [entry for _, callees in roots.values() for entry in callees.written.values()]
    replaced = {old for old, _, _ in written if is_private(old)} | set(roots)
    staying = [
        *(op for op in module.ops if op not in replaced),
        *(new for new, _ in roots.values()),
    ]
    staying += [new for _, new, _ in written]
    relinked = {call for _, _, sites in written for call in sites}
    for op in staying:  # It grows, since what a kept function calls is kept too.
        for name in symbols_used_by(op, relinked):
            function = functions.get(name)
            if function is not None and function in replaced and function not in roots:
                replaced.remove(function)
                staying.append(function)
    taken = symbol_names(module) - {f.sym_name.data for f in replaced if f not in roots}
    for old, new, sites in written:
        own = old.sym_name.data
        name = unused_name(own, taken if old in replaced else taken | {own})
        taken.add(name)
        new.sym_name, new.sym_visibility = StringAttr(name), StringAttr("private")
        block.insert_op_before(new, old)
        for call in sites:
            call.callee = SymbolRefAttr(name)
    for old, (new, _) in roots.items():
        block.insert_op_before(new, old)
    for old in replaced:
        block.detach_op(old)
