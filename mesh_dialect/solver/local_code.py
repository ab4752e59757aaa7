"""One device's code for an op under a choice, or for a reshard.

`mesh-localize` emits it, and the solver prices the same code.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, with_shape
from mesh_dialect.resharding.planner import plan
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.reshards import emit_plan
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import Tensor
from mesh_dialect.solver.instances import Instance

Restated = tuple[Sharding, list[int] | None]
"""What `restate_on_mesh` gives."""


def tile_type(mesh: Mesh, value: SSAValue, sharding: Sharding) -> Attribute:
    if not is_tensor(value):
        return value.type
    return with_shape(value.type, local_shape(mesh, sharding, shape_of(value)))


def write_op(
    build: DeviceBuilder,
    op: Operation,
    instance: Instance,
    choice: Choice,
    given: Sequence[SSAValue | None],
    types: Sequence[Attribute],
    local_of: Callable[[SSAValue], SSAValue],
) -> Sequence[SSAValue]:
    """`given` has a tile for each input, or None where only the shape counts and differs.

    `types` are those of the results, and `local_of` gives what the op's regions capture.
    """
    inputs = instance.inputs(op)
    tiles = []
    for value, tile, sharding in zip(inputs, given, choice.shardings, strict=False):
        if tile is None:
            shape = local_shape(build.mesh, sharding, shape_of(value))
            tile = build.empty([size or 0 for size in shape], element_of(value))
        tiles.append(tile)
    ops = instance.absorbed.ops(op) if instance.absorbed else [op]
    captured = {v: local_of(v) for inner in ops if inner.regions for v in captured_values(inner)}
    operands = tiles if instance.absorbed else tiles[: len(op.operands)]
    rule = instance.rule
    local = LocalOp(op, rule, choice.shares, operands, captured, [*types], build, choice.portable)
    if not (choice.axes or rule.is_random):
        if instance.absorbed:
            values = captured | dict(zip(inputs, tiles, strict=True))
            for inner in reversed(ops[1:]):
                build.add(inner.clone(values))
            local.operands = [values[value] for value in op.operands]
        return local.clone()
    local.mask_padding(rule.masks)
    results = (rule.localize or LocalOp.clone)(local)
    # A hook's result may know a size that the op's type has as `?`.
    return [build.cast(v, t) if is_tensor(v) else v for v, t in zip(results, types, strict=True)]


def write_reshard(
    build: DeviceBuilder,
    tensor: Tensor,
    tile: SSAValue,
    source: Restated,
    target: Restated,
    splat: Any,
) -> SSAValue:
    """`splat` is the number that fills the tensor, if it is known."""
    old, holders = source
    new, receivers = target
    if holders is not None:
        tile = _permute(build, tile, sorted(range(len(holders)), key=holders.__getitem__))
    steps = plan(tensor.request(tensor.costs.id_of(old), tensor.costs.id_of(new)))
    tile = emit_plan(build, tile, steps, old, None if old.partial else splat)
    return tile if receivers is None else _permute(build, tile, receivers)


def _permute(build: DeviceBuilder, value: SSAValue, receivers: list[int]) -> SSAValue:
    if receivers == sorted(receivers) or 0 in shape_of(value):
        return value
    return build.send_pairs(value, (*map(Axis, range(build.mesh.rank)),), receivers)
