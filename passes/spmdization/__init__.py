"""`mesh-spmdization`: annotated functions become per-device functions with collectives."""

import warnings
from dataclasses import dataclass
from math import lcm

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.diagnostics import MeshError, MeshWarning
from mesh_dialect.ir.interface import write_interface
from mesh_dialect.ir.symbols import meshes_of, modules_in
from mesh_dialect.passes.base import AtomicPass, move_contents
from mesh_dialect.passes.solver import solve
from mesh_dialect.passes.solver.functions import CallGraph
from mesh_dialect.passes.solver.rebuilding import Specializations, install
from mesh_dialect.passes.spmdization.boundary import connect_interface
from mesh_dialect.passes.spmdization.fallbacks import costly_fallbacks
from mesh_dialect.passes.spmdization.reasons import Reasons
from mesh_dialect.passes.spmdization.regathering import regather
from mesh_dialect.passes.spmdization.rolls import unwrap_rolls, wrap_rolls
from mesh_dialect.passes.spmdization.writer import DeviceWriter
from mesh_dialect.passes.support.dead_code import erase_dead_ops
from mesh_dialect.passes.support.importing import import_annotations, is_annotated
from mesh_dialect.passes.support.lower_permutes import lower_permutes
from mesh_dialect.rules.control import LOOPS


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

    def improve(self, function: FuncOp) -> None:
        """Runs on each function that the pass has written."""

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        import_annotations(ctx, module)
        found: list[MeshWarning] = []
        for inner in modules_in(module):
            found += self._within_limit(inner)
        if stray := next((op for op in module.walk() if op.name == "mesh.shard"), None):
            raise MeshError("only annotations in a func.func can be partitioned", stray)
        for warning in found:
            warnings.warn(warning, stacklevel=2)

    def _within_limit(self, module: ModuleOp) -> list[MeshWarning]:
        has_loops = self.memory_limit and any(op.name in LOOPS for op in module.walk())
        spare = module.clone() if has_loops else None
        found, excess = self._partition(module, frugal=False)
        if spare is not None and excess:
            frugal_found, frugal_excess = self._partition(spare, frugal=True)
            if frugal_excess < excess:
                move_contents(spare, module)
                return frugal_found
        return found

    def _partition(self, module: ModuleOp, frugal: bool) -> tuple[list[MeshWarning], int]:
        """Returns what to warn of, and the bytes by which the memory limit is missed."""
        meshes = meshes_of(module).values()
        if all(mesh.is_static for mesh in meshes):
            wrap_rolls(module, lcm(*(mesh.size for mesh in meshes)))
        calls, written, found = CallGraph(module), {}, []
        for root in calls.roots():
            solution, callees = solve(calls, root, self.portable, frugal), Specializations()
            frame, reasons = solution.graph.root, Reasons(solution.graph)
            function = DeviceWriter(solution, frame, callees, reasons, self.bound_memory).write()
            write_interface(function, connect_interface(solution, function))
            written[root] = function, callees
            found += costly_fallbacks(solution)
        install(module, written)
        unwrap_rolls(module)
        total_excess = 0
        for function, callees in written.values():
            for new in (function, *(entry[1] for entry in callees.written.values())):
                erase_dead_ops(new)
                self.improve(new)
                if self.portable:
                    lower_permutes(new)
            if self.memory_limit and peak_bytes(function) > self.memory_limit:
                regather(function, self.memory_limit)
                if (excess := peak_bytes(function) - self.memory_limit) > 0:
                    total_excess += excess
                    message = (
                        f"@{function.sym_name.data} needs {self.memory_limit + excess} bytes per "
                        f"device, {excess} more than the memory limit of {self.memory_limit}"
                    )
                    found.append(MeshWarning(message, function))
        return found, total_excess
