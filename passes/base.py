"""What all of our passes share: they succeed whole, or leave the module as it was."""

from abc import abstractmethod
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass


@dataclass(frozen=True)
class AtomicPass(ModulePass):
    """Rewrites a copy and swaps it in, so that a `MeshError` changes nothing."""

    def applies_to(self, module: ModuleOp) -> bool:
        """False spares the copy when there is nothing to do."""
        return True

    @abstractmethod
    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        """Changes `module` in place."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not self.applies_to(op):
            return
        copy = op.clone()
        self.rewrite(ctx, copy)
        op.attributes = copy.attributes
        op.body.detach_block(op.body.block)
        op.body.add_block(copy.body.detach_block(copy.body.block))
