"""`mesh-recompute` and `mesh-microbatch`: the same step in less memory, for more time."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import callees_first
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.passes.annotate.naming import entry_function
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.buffers import restore_buffers
from mesh_dialect.passes.partitioning_pass import SIMPLIFICATIONS
from mesh_dialect.passes.support.importing import (
    convert_annotations,
    import_annotations,
    import_functions,
)


def check_microbatches(count: int | None) -> None:
    if count is not None and (count < 1 or count is True):
        raise ValueError("microbatches must be a positive number")


def simplify(function: FuncOp) -> None:
    """Its module, as the solver reads it."""
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    import_annotations(Context(), module)
    for simplification in SIMPLIFICATIONS:
        simplification(callees_first(function)[::-1])


class Recipe(NamedTuple):
    """How a step is rewritten before it is sharded."""

    microbatches: int = 1
    recompute: str = "none"

    def __str__(self) -> str:
        parts = [f"{self.microbatches} microbatches"] if self.microbatches > 1 else []
        parts += [f"{self.recompute} recomputation"] if self.recompute != "none" else []
        return " and ".join(parts)

    def apply(self, function: FuncOp) -> FuncOp:
        """Returns the function that takes its place. After an error its module is of no use."""
        if self.recompute != "none":
            from mesh_dialect.passes.recipe.recomputing import recompute

            recompute(function, is_selective=self.recompute == "selective")
        if self.microbatches > 1:
            from mesh_dialect.passes.recipe.microbatches import cut_into_microbatches

            simplify(function)
            return cut_into_microbatches(function, self.microbatches)
        return function


AS_WRITTEN = Recipe()


@dataclass(frozen=True)
class _RecipePass(AtomicPass):
    function: str | None = None
    """The step, if the module has several public functions and no @main."""

    def follow(self, recipe: Recipe, ctx: Context, module: ModuleOp) -> None:
        convert_annotations(ctx, module)
        function = entry_function(module, self.function, module)
        import_functions(module, [function], {op.name for op in all_ops(module)})
        recipe.apply(function)
        restore_buffers(module)


@dataclass(frozen=True)
class RecomputePass(_RecipePass):
    """Saves less for the backward pass, which computes the rest again. No value changes."""

    name = "mesh-recompute"

    selective: bool = False
    """Repeat only what is cheap for its size, and not the large matmuls."""

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        self.follow(Recipe(recompute="selective" if self.selective else "full"), ctx, module)


@dataclass(frozen=True)
class MicrobatchPass(_RecipePass):
    """Runs a step in a loop over parts of its batch, and adds up what is summed over the batch.

    It is an error if the parts need one another, as in a batch norm.
    """

    name = "mesh-microbatch"

    count: int = 2
    """How many parts. It must divide the batch."""

    def __post_init__(self) -> None:
        check_microbatches(self.count)

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        self.follow(Recipe(microbatches=self.count), ctx, module)
