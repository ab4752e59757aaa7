"""`mesh-localize`: from global types and reshards to the program of one device."""

from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callees_first, defined_functions
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.interface import Interface, is_partitioned
from mesh_dialect.ir.manual import dissolve_regions
from mesh_dialect.ir.shard_op import ReshardOp, ShardOp
from mesh_dialect.ir.shardings import SHARDINGS, Entry, read_entry
from mesh_dialect.ir.symbols import meshes_of, modules_in
from mesh_dialect.passes.buffers import restore_buffers
from mesh_dialect.passes.localize.blocks import adapt_to_blocks
from mesh_dialect.passes.localize.writer import DeviceWriter
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.passes.support.importing import has_annotations
from mesh_dialect.rules.local.lower_permutes import lower_permutes

if TYPE_CHECKING:
    from mesh_dialect.passes.pipeline.driver import Driver


def _driver_for(root: FuncOp, entry: Entry, options: PartitioningPass) -> "Driver | None":
    from mesh_dialect.passes.pipeline.driver import driver_for  # Few programs need it.

    return driver_for(root, entry, options)


def localize(module: ModuleOp, options: PartitioningPass) -> list[FuncOp]:
    """In `module` and those nested in it. Returns the new functions."""
    written: dict[FuncOp, FuncOp] = {}
    interfaces: dict[FuncOp, Interface | None] = {}
    drivers: list[Driver] = []
    for inner in modules_in(module):
        roots = {f: entry for f in defined_functions(inner).values() if (entry := read_entry(f))}
        for whole, own in roots.items():
            driver = _driver_for(whole, own, options) if len(meshes_of(inner)) > 1 else None
            if driver:
                drivers.append(driver)
            writer_for = cache(partial(DeviceWriter, whole, options=options))
            for root, entry in (driver.tasks if driver else {whole: own}).items():
                writer = writer_for(entry)  # The tasks of one stage share callees.
                functions = (f for f in callees_first(root, written) if SHARDINGS in f.attributes)
                written.update((function, writer.write(function)) for function in functions)
                interfaces[root] = writer.interface
    for old, new in written.items():
        Rewriter.replace_op(old, new)
        if interface := interfaces.get(old):
            adapt_to_blocks(new, interface)
        dissolve_regions(new)
        erase_dead_ops(new)
        if options.portable:
            lower_permutes(new)
    return [*written.values(), *(driver.finish() for driver in drivers)]


def warn_above_limit(functions: list[FuncOp], options: PartitioningPass) -> None:
    limit = options.limit or 0
    for function in filter(is_partitioned, functions) if limit else ():
        if (peak := peak_bytes(function)) > limit:
            message = (
                f"@{function.sym_name.data} needs {peak} bytes per device, "
                f"{peak - limit} more than the memory limit of {limit}"
            )
            warn(message, function)


@dataclass(frozen=True)
class LocalizePass(PartitioningPass):
    """Rewrites the output of `mesh-insert-reshards` to local types, masks and collectives.

    It decides nothing: each op is split as its operands and results say, and each `mesh.reshard`
    becomes the collectives that the planner gives for it. It warns if `memory-limit` is missed.
    """

    name = "mesh-localize"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        advice = "run mesh-insert-reshards before mesh-localize"
        if has_annotations(module):
            first = next((op for op in all_ops(module) if isinstance(op, ShardOp)), module)
            raise MeshError(f"the program still has annotations; {advice}", first)
        functions = localize(module, self)
        if stray := next((op for op in all_ops(module) if isinstance(op, ReshardOp)), None):
            raise MeshError(f"no function with a `mesh.entry` reaches this op; {advice}", stray)
        warn_above_limit(functions, self)
        restore_buffers(module)
