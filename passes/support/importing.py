"""Recognizing annotations in any dialect that we read."""

from collections.abc import Sequence, Set
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.dialects.elements import is_tiny_float
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.manual import BoundaryOp
from mesh_dialect.ir.shard_op import ReshardOp, ShardingOp, ShardOp
from mesh_dialect.ir.shardings import ENTRY, SHARDINGS
from mesh_dialect.ir.symbols import meshes_of, modules_in
from mesh_dialect.ir.tasks import STAGES
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.buffers import has_buffers
from mesh_dialect.passes.expand import align_lookups, expand_ops, expansion_of, has_quantized_types
from mesh_dialect.passes.sdy_to_mesh import SdyToMeshPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass
from mesh_dialect.passes.tiled_loops import OTHER_LOOPS, may_tile
from mesh_dialect.passes.tiled_loops.tiling_marks import HAS_TILING
from mesh_dialect.sharding.mesh import same_devices
from mesh_dialect.solver.call_graph import CallGraph

_IMPORTS = (ShardToMeshPass(), SdyToMeshPass())
_RUNNABLE = ("mesh", "propagation_barrier", "reshard", "sharding_constraint", "sharding_group")


def has_annotations(module: ModuleOp) -> bool:
    has_ours = any(isinstance(op, ShardOp) for op in all_ops(module))
    return has_ours or any(importer.applies_to(module) for importer in _IMPORTS)


def is_annotated(module: ModuleOp) -> bool:
    """Whether some pass of partitioning has work to do."""
    ops = all_ops(module)
    return (
        any(issubclass(kind, ShardingOp) for kind in set(map(type, ops)))
        or any(ENTRY in op.attributes or STAGES in op.attributes for op in ops)
        or any(importer.applies_to(module) for importer in reversed(_IMPORTS))
    )


def _needs_import(op: Operation) -> bool:
    dialect, _, name = op.name.partition(".")
    return isinstance(op, BoundaryOp) or (dialect == "sdy" and name not in _RUNNABLE)


def runnable(module: ModuleOp) -> ModuleOp:
    """`module`, or else a copy without the ops that the simulator cannot run."""
    if ShardToMeshPass().applies_to(module):
        module = clone(module)
        ShardToMeshPass().rewrite(Context(), module)
    names = {op.name for op in all_ops(module)}
    if any(map(expansion_of, names)) or has_quantized_types(module):
        module = clone(module)
        names = expand_ops(module)
    if has_buffers(module, names) or not OTHER_LOOPS.isdisjoint(names):
        module = clone(module)
        _write_on_tensors(module, [*defined_functions(module).values()], names, quiet=True)
    if not any(map(_needs_import, all_ops(module))):
        return module
    from mesh_dialect.passes.sdy_to_mesh.unsplit import with_whole_tensors

    return with_whole_tensors(module)


def convert_annotations(ctx: Context, module: ModuleOp) -> None:
    """Those of other dialects become ours. All other ops stay."""
    for importer in _IMPORTS:
        if importer.applies_to(module):
            importer.rewrite(ctx, module)
    import_reshards(module)


def import_functions(module: ModuleOp, entries: Sequence[FuncOp], op_names: Set[str]) -> None:
    """Writes `entries` and their callees on whole tensors. `op_names` are the module's."""
    functions = CallGraph(module).reached_from(*entries)
    _write_on_tensors(module, functions, op_names, quiet=False)
    if may_tile(op_names):
        from mesh_dialect.passes.tiled_loops.untiling import untile

        meshes = [*meshes_of(module).values()]
        has_stages = not all(same_devices(*pair) for pair in pairwise(meshes))
        untiled = [
            untile(f, single_ops_only=has_stages or STAGES in f.attributes) for f in functions
        ]
        for entry in entries if any(untiled) else ():
            entry.attributes[HAS_TILING] = UnitAttr()


def import_annotated_functions(module: ModuleOp, op_names: Set[str]) -> None:
    for inner in modules_in(module):
        calls = CallGraph(inner)
        if entries := [function for function in calls.summaries if calls.annotations(function)]:
            import_functions(inner, entries, op_names)


def _write_on_tensors(
    module: ModuleOp, functions: Sequence[FuncOp], op_names: Set[str], quiet: bool
) -> None:
    """Without buffers, and with no counted loop but `scf.for`."""
    if not OTHER_LOOPS.isdisjoint(op_names):
        from mesh_dialect.passes.tiled_loops.sequential import make_loops_sequential

        for function in functions:
            make_loops_sequential(function, tiles_only=not quiet)
    if functions and has_buffers(module, op_names):
        from mesh_dialect.passes.buffers.signature import promote_buffers

        promote_buffers(module, functions, quiet)


def import_annotations(ctx: Context, module: ModuleOp) -> None:
    names = expand_ops(module)
    convert_annotations(ctx, module)
    if has_buffers(module, names) or may_tile(names):
        import_annotated_functions(module, names)
    for function in (f for inner in modules_in(module) for f in defined_functions(inner).values()):
        if SHARDINGS not in function.attributes and not is_partitioned(function):
            align_lookups(function)
    if _has_tiny_floats(module):
        from mesh_dialect.passes.support.widening import widen_tiny_sums

        widen_tiny_sums(module)


def _has_tiny_floats(module: ModuleOp) -> bool:
    types = {id(value.type): value.type for op in all_ops(module) for value in op.results}
    return any(is_tiny_float(element_of(type_)) for type_ in types.values())


def import_reshards(module: ModuleOp) -> None:
    """A `mesh.reshard` that a user wrote is an annotation for users."""
    functions = (f for inner in modules_in(module) for f in inner.ops if isinstance(f, FuncOp))
    annotated = (function for function in functions if SHARDINGS not in function.attributes)
    for op in [op for each in annotated for op in all_ops(each) if type(op) is ReshardOp]:
        annotation = ShardOp(op.src, op.placement, for_users=True)
        annotation.location = op.location
        Rewriter.replace_op(op, annotation)
