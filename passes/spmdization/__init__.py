"""`mesh-spmdization`: annotated functions become per-device functions with collectives."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.interface import write_interface
from mesh_dialect.passes.base import AtomicPass
from mesh_dialect.passes.dead_code import erase_dead_ops
from mesh_dialect.passes.importing import import_annotations, is_annotated, modules_in
from mesh_dialect.passes.lower_permutes import lower_permutes
from mesh_dialect.passes.rebuilding import Specializations, install
from mesh_dialect.passes.solver import solve
from mesh_dialect.passes.solver.functions import CallGraph
from mesh_dialect.passes.spmdization.boundary import connect_interface
from mesh_dialect.passes.spmdization.reasons import Reasons
from mesh_dialect.passes.spmdization.writer import DeviceWriter


@dataclass(frozen=True)
class SpmdizationPass(AtomicPass):
    """Rewrites each annotated function to local types and collectives.

    The solver decides where annotations are missing or do not suit an op. A function without
    annotations stays as it is.
    """

    name = "mesh-spmdization"

    portable: bool = False
    """Use only the ops that upstream MLIR has."""
    bound_memory: bool = False
    """Keep the buffers of each resharding within the larger of its two tiles."""
    memory_limit: int | None = None
    """Bytes per device. Above it, gather again rather than keep; warn if that is not enough."""

    def __post_init__(self) -> None:
        if self.memory_limit is not None and self.memory_limit < 1:
            raise ValueError("memory-limit must be a positive number of bytes")

    def applies_to(self, module: ModuleOp) -> bool:
        return is_annotated(module)

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        import_annotations(ctx, module)
        for inner in modules_in(module):
            self._partition(inner)
        if stray := next((op for op in module.walk() if op.name == "mesh.shard"), None):
            raise MeshError(
                "only annotations in a func.func that is called or public can be partitioned", stray
            )

    def _partition(self, module: ModuleOp, frugal: bool = False) -> list[FuncOp]:
        calls, written = CallGraph(module), {}
        for root in calls.roots():
            solution, callees = solve(calls, root, self.portable, frugal), Specializations()
            frame, reasons = solution.graph.root, Reasons(solution.graph)
            function = DeviceWriter(solution, frame, callees, reasons, self.bound_memory).write()
            write_interface(function, connect_interface(solution, function))
            written[root] = function, callees
        install(module, calls, written)
        for function, callees in written.values():
            for new in (function, *(entry[1] for entry in callees.written.values())):
                erase_dead_ops(new)
                if self.portable:
                    lower_permutes(new)
        return [function for function, _ in written.values()]
