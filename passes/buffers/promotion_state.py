"""How far a function on buffers has been rewritten as one on tensors."""

from collections.abc import Sequence

from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.ir.types import as_tensor_type
from mesh_dialect.passes.buffers import escapes
from mesh_dialect.passes.buffers.handles import Handle, Memory
from mesh_dialect.rules.local.tensors import TensorBuilder


class Promotion:
    def __init__(self, found: escapes.Escapes) -> None:
        self.escapes = found
        self.memory = Memory(TensorBuilder(Block()))
        self.handles: dict[SSAValue, Handle] = {}
        self.old_ops: list[Operation] = []
        self.old_arguments: list[BlockArgument] = []
        """These and `old_ops` stay until `finish`, since later ops are read through them."""

    @property
    def build(self) -> TensorBuilder:
        return self.memory.build

    def start_at(self, op: Operation) -> None:
        self.memory.build = TensorBuilder(Block())
        self.build.location = op.location

    def insert_before(self, op: Operation) -> None:
        """Places what was built since `start_at`."""
        Rewriter.inline_block(self.build.block, InsertPoint.before(op))

    def read(self, value: SSAValue) -> SSAValue:
        if value not in self.handles:
            return value
        return self.build.cast(self.memory.read(self.handles[value]), as_tensor_type(value.type))

    def replace_argument(self, old: BlockArgument) -> BlockArgument:
        """By a tensor, which stands before it until `finish`."""
        new = old.block.insert_arg(as_tensor_type(old.type), old.index)
        new.name_hint = old.name_hint
        new.location = old.location
        self.handles[old] = self.memory.allocate(new)
        self.old_arguments.append(old)
        return new

    def finish(self) -> None:
        for op in reversed(self.old_ops):
            Rewriter.erase_op(op)
        for argument in self.old_arguments:
            argument.block.erase_arg(argument)


def rebuilt(op: Operation, operands: Sequence[SSAValue], types: Sequence[Attribute]) -> Operation:
    """Takes the regions of `op`."""
    return type(op).create(
        operands=operands,
        result_types=types,
        properties=dict(op.properties),
        attributes=dict(op.attributes),
        regions=[op.detach_region(region) for region in op.regions],
    )
