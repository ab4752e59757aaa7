"""`mesh-spmdization` and `mesh-partition`: the passes of partitioning in one."""

import warnings
from dataclasses import dataclass, fields

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.passes.buffers import restore_buffers
from mesh_dialect.passes.insert_reshards import Outcome, insert_reshards
from mesh_dialect.passes.localize import localize, warn_above_limit
from mesh_dialect.passes.optimize import optimize_collectives
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.passes.support.importing import import_annotations
from mesh_dialect.solver.options import Options


@dataclass(frozen=True)
class SpmdizationPass(PartitioningPass):
    """Rewrites each annotated function to local types and collectives.

    It is `sharding-propagation`, `mesh-insert-reshards` and `mesh-localize`. A function without
    annotations stays as it is.
    """

    name = "mesh-spmdization"

    def improve(self, functions: list[FuncOp]) -> None:
        """Runs on the functions that the pass has written."""

    def partition(self, ctx: Context, module: ModuleOp, quiet: bool = False) -> Outcome:
        """Rewrites only the annotated functions, and leaves their buffers as tensors.

        `quiet` leaves the fallbacks to the caller.
        """
        import_annotations(ctx, module)
        outcome = insert_reshards(module, self)
        functions = localize(module, self)
        for warning in () if quiet else outcome.fallbacks:
            warnings.warn(warning, stacklevel=2)
        self.improve(functions)
        warn_above_limit(functions, self)
        return outcome

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        self.partition(ctx, module)
        restore_buffers(module)


@dataclass(frozen=True)
class PartitionPass(SpmdizationPass):
    """`mesh-spmdization`, `mesh-optimize-collectives` and, with a machine, `mesh-schedule`."""

    name = "mesh-partition"

    def applies_to(self, module: ModuleOp) -> bool:
        return super().applies_to(module) or any(isinstance(o, CollectiveOp) for o in module.walk())

    def improve(self, functions: list[FuncOp]) -> None:
        for function in functions:
            optimize_collectives(function)
        if self.target and self.limit:
            from mesh_dialect.passes.mesh_schedule import schedule

            schedule([*filter(is_partitioned, functions)], self.target, self.limit)

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        self.partition(ctx, module)
        optimize_collectives(module)
        restore_buffers(module)


@dataclass(frozen=True)
class Forecast(PartitionPass):
    """For a search that compares plans: `mesh-partition` finds the same, or a better one."""

    @classmethod
    def of(cls, options: PartitioningPass) -> "Forecast":
        if isinstance(options, Forecast):  # A copy would load the machine again.
            return options
        return cls(**{own.name: getattr(options, own.name) for own in fields(PartitioningPass)})

    @property
    def for_solver(self) -> Options:
        return super().for_solver._replace(is_forecast=True)
