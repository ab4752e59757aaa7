"""Partitioning so that every argument and result can be a `jax.Array`."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from math import prod
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.interface import GlobalTensor, read_interface
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.sdy_to_mesh import SdyToMeshPass
from mesh_dialect.passes.sdy_to_mesh.keys import HLO_KEY, SDY_KEY
from mesh_dialect.sharding.mesh import Axes, Mesh
from mesh_dialect.sharding.sharding import REPLICATED, Sharding, divides
from mesh_dialect.solver.meshes import restate_on_mesh

Annotate = Callable[[ModuleOp], None]
"""Adds annotations to those of JAX."""


def nearest_for_jax(tensor: GlobalTensor, mesh: Mesh) -> Sharding:
    """What a `PartitionSpec` can say of it: whole axes that cut it evenly, and nothing partial."""

    def kept(axes: Axes, size: int | None) -> Axes:
        axes = tuple(takewhile(lambda axis: not axis.size, axes))
        while not divides(mesh, axes, size):
            axes = axes[:-1]
        return axes

    return Sharding(map(kept, tensor.placement.sharding.split, tensor.shape))


def _mesh_shapes(main: FuncOp, facts: dict[str, Any]) -> list[tuple[int, ...]]:
    """For each argument and result, the mesh on which JAX will state a sharding that we choose."""
    first = next((s.mesh.axis_sizes for s in facts["in_shardings"] if hasattr(s, "mesh")), ())
    shapes = []
    for side, types in (("in", main.function_type.inputs), ("out", main.function_type.outputs)):
        avals = facts[f"global_{side}_avals"]
        shapes += [()] * (len(types) - len(avals))  # The tokens of effects come first.
        own = (aval.sharding.mesh.axis_sizes if hasattr(aval, "shape") else () for aval in avals)
        shapes += (shape or first for shape in own)
    return shapes


def _can_state(shape: tuple[int, ...], mesh: Mesh, sharding: Sharding) -> bool:
    """Whether whole axes of a mesh of that `shape` give the same tiles to the same devices."""
    if shape == tuple(mesh.static_shape) or not shape or prod(shape) != mesh.size:
        return True
    restated, holders = restate_on_mesh(Mesh(shape, mesh.device_ids), mesh, sharding)
    return holders is None and not any(axis.size for axis in restated.axes)


def annotate(function: FuncOp, number: int, placement: Placement) -> None:
    """`number` counts the arguments, then the results."""
    end, count = function.get_return_op(), len(function.args)
    assert end is not None
    is_result = number >= count
    value = end.operands[number - count] if is_result else function.args[number]
    uses = [(end, number - count)] if is_result else [(u.operation, u.index) for u in value.uses]
    shard = ShardOp(value, placement, is_result)
    start = InsertPoint.at_start(function.body.block)
    Rewriter.insert_op(shard, InsertPoint.before(end) if is_result else start)
    for user, index in uses:
        user.operands[index] = shard.result


def _is_stated(attributes: Any, number: int) -> bool:
    return attributes is not None and not {SDY_KEY, HLO_KEY}.isdisjoint(
        attributes.data[number].data
    )


def _restate_on_main_mesh(module: ModuleOp) -> None:
    """A manual computation has one mesh. XLA moves the tiles that belong on other devices."""
    meshes = meshes_of(module)
    main = next(iter(meshes))
    for op in module.walk():
        if isinstance(op, ShardOp):
            name, sharding = op.placement
            restated, _ = restate_on_mesh(meshes[main], meshes[name], sharding)
            op.shard = ShardingAttr.of(Placement(main, restated))


def partition_for_jax(
    original: ModuleOp,
    partition: PartitionPass,
    facts: dict[str, Any],
    add_annotations: Annotate | None = None,
) -> ModuleOp:
    """Where we choose a sharding that does not suit JAX, the nearest that does is fixed."""
    ctx, annotated, main = make_context(), original.clone(), find_function(original, "main")
    stated = [_is_stated(main.arg_attrs, n) for n in range(len(main.args))]
    stated += (_is_stated(main.res_attrs, n) for n in range(len(main.function_type.outputs)))
    undecided = {number for number, is_stated in enumerate(stated) if not is_stated}
    shapes = _mesh_shapes(main, facts)
    SdyToMeshPass().apply(ctx, annotated)
    if add_annotations:
        add_annotations(annotated)
    while True:
        partition.apply(ctx, module := annotated.clone())
        interface, meshes = read_interface(find_function(module, "main")), meshes_of(module)
        if interface is None:
            return module
        tensors = (*interface.arguments, *interface.results)
        home = meshes[interface.meshes[0]]
        placements = (tensor.placement for tensor in tensors if tensor is not None)
        if any(restate_on_mesh(home, meshes[name], own)[1] for name, own in placements):
            _restate_on_main_mesh(annotated)
            continue
        if not _fix_unsuited(annotated, tensors, meshes, undecided, shapes):
            return module


def _fix_unsuited(
    annotated: ModuleOp,
    tensors: Sequence[GlobalTensor | None],
    meshes: dict[str, Mesh],
    undecided: set[int],
    shapes: Sequence[tuple[int, ...]] = (),
) -> bool:
    """Annotates those of the `undecided` that JAX cannot take. Says whether there were any."""
    count = len(undecided)
    for number, tensor in enumerate(tensors):
        if tensor is not None and number in undecided:
            name, chosen = tensor.placement
            nearest = nearest_for_jax(tensor, meshes[name])
            if shapes and not _can_state(shapes[number], meshes[name], nearest):
                nearest = REPLICATED
            if nearest != chosen:
                annotate(find_function(annotated, "main"), number, Placement(name, nearest))
                undecided.remove(number)
    return len(undecided) < count


def partition_stages(annotated: ModuleOp, partition: PartitionPass) -> ModuleOp:
    """As `partition_for_jax`, for a function that `mesh.shard` places, on any meshes."""
    main = find_function(annotated, "main")
    returned = (main.get_return_op() or main).operands
    users = ([use.operation for use in argument.uses] for argument in main.args)
    stated = [any(isinstance(op, ShardOp) and not op.for_users for op in own) for own in users]
    stated += (isinstance(value.owner, ShardOp) for value in returned)
    undecided = {number for number, is_stated in enumerate(stated) if not is_stated}
    while True:
        partition.apply(make_context(), module := annotated.clone())
        interface = read_interface(find_function(module, "main"))
        assert interface is not None
        tensors = (*interface.arguments, *interface.results)
        if not _fix_unsuited(annotated, tensors, meshes_of(module), undecided):
            return module
