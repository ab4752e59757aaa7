"""Partitioning so that every argument and result can be a `jax.Array`."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.stablehlo.sdy_attributes import TensorShardingAttr
from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.spec_limits import SpecLimits, write_spec_limits
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.sdy_to_mesh import SdyToMeshPass
from mesh_dialect.passes.sdy_to_mesh.keys import HLO_KEY, SDY_KEY
from mesh_dialect.solver.restating import restate_on_mesh

Annotate = Callable[[ModuleOp], None]
"""Adds annotations to those of JAX."""


def annotate(function: FuncOp, number: int, placement: Placement) -> None:
    """`number` counts the arguments, then the results."""
    end = function.get_return_op()
    count = len(function.args)
    assert end is not None
    is_result = number >= count
    value = end.operands[number - count] if is_result else function.args[number]
    uses = [(end, number - count)] if is_result else [(u.operation, u.index) for u in value.uses]
    shard = ShardOp(value, placement, is_result)
    start = InsertPoint.at_start(function.body.block)
    Rewriter.insert_op(shard, InsertPoint.before(end) if is_result else start)
    for user, index in uses:
        user.operands[index] = shard.result


def _is_decided(attributes: Any, number: int) -> bool:
    """Whether JAX leaves us no choice for that argument or result."""
    entry = attributes.data[number].data if attributes else {}
    if not isinstance(written := entry.get(SDY_KEY), TensorShardingAttr):
        return HLO_KEY in entry
    return bool(written.data.unreduced) or not any(d.is_open for d in written.data.dimensions)


def _spec_limits(main: FuncOp, facts: dict[str, Any]) -> dict[int, SpecLimits]:
    """JAX states a sharding that we choose on the value's own mesh, or on the first argument's."""
    first = next((s.mesh.axis_sizes for s in facts["in_shardings"] if hasattr(s, "mesh")), ())
    sides = (
        (0, main.function_type.inputs, main.arg_attrs, facts["global_in_avals"]),
        (len(main.args), main.function_type.outputs, main.res_attrs, facts["global_out_avals"]),
    )
    limits = {}
    for start, types, attributes, avals in sides:
        tokens = len(types) - len(avals)  # Those of effects come first.
        for number, aval in enumerate(avals, tokens):
            if hasattr(aval, "shape") and not _is_decided(attributes, number):
                mesh = aval.sharding.mesh.axis_sizes or first
                limits[start + number] = SpecLimits(len(aval.shape), mesh)
    return limits


def _restate_on_main_mesh(module: ModuleOp) -> None:
    """A manual computation has one mesh. XLA moves the tiles that belong on other devices."""
    meshes = meshes_of(module)
    main = next(iter(meshes), "")
    for op in module.walk():
        if isinstance(op, ShardOp) and op.placement.mesh != main:
            name, sharding = op.placement
            restated, _ = restate_on_mesh(meshes[main], meshes[name], sharding)
            op.shard = ShardingAttr.of(Placement(main, restated))


def partition_within(
    module: ModuleOp, partition: PartitionPass, limits: dict[int, SpecLimits]
) -> None:
    write_spec_limits(find_function(module, "main"), limits)
    partition.apply(make_context(), module)
    write_spec_limits(find_function(module, "main"), {})


def partition_for_jax(
    original: ModuleOp,
    partition: PartitionPass,
    facts: dict[str, Any],
    add_annotations: Annotate | None = None,
) -> ModuleOp:
    """`facts` are what JAX compiles `original` with."""
    module = original.clone()
    SdyToMeshPass().apply(make_context(), module)
    if add_annotations:
        add_annotations(module)
    _restate_on_main_mesh(module)
    partition_within(module, partition, _spec_limits(find_function(original, "main"), facts))
    return module
