"""What all of our passes share: they succeed whole, or leave the module as it was."""

import gc
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mesh_dialect.dialects.offering import correct_classes
from mesh_dialect.dialects.shortcuts import clone

_ALLOCATIONS_PER_COLLECTION = 500_000


def move_contents(source: ModuleOp, target: ModuleOp) -> None:
    target.attributes = source.attributes
    target.body.detach_block(target.body.block)
    target.body.add_block(source.body.detach_block(source.body.block))


@contextmanager
def _rare_collections() -> Iterator[None]:
    """IR is long-lived and full of cycles, and Python would spend a third of its time on them."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _ALLOCATIONS_PER_COLLECTION), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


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
        with _rare_collections():
            self.rewrite(ctx, copy := clone(op))
        correct_classes(copy)
        move_contents(copy, op)

    def apply_in_place(self, ctx: Context, op: ModuleOp) -> None:
        """Spares the copy, for a caller that drops the module after an error."""
        if self.applies_to(op):
            self.rewrite(ctx, op)
