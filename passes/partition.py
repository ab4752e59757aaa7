"""`mesh-partition`: from annotations in any dialect to an optimized per-device program."""

from dataclasses import dataclass

from xdsl.dialects.func import FuncOp

from mesh_dialect.passes.optimize import optimize_collectives
from mesh_dialect.passes.spmdization import SpmdizationPass


@dataclass(frozen=True)
class PartitionPass(SpmdizationPass):
    """Imports `shard` or Shardy annotations, propagates, partitions and optimizes collectives.

    It has the options of `mesh-spmdization`.
    """

    name = "mesh-partition"

    def improve(self, function: FuncOp) -> None:
        optimize_collectives(function)
