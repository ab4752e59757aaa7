"""A partitioned function's edge: its interface, and arguments and results on other meshes."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of
from mesh_dialect.ir.interface import GlobalTensor, Interface
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.passes.solver import Solution
from mesh_dialect.passes.solver.graph import Node
from mesh_dialect.passes.solver.meshes import bring_home
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.sharding.mesh import Axis


def connect_interface(
    solution: Solution, function: FuncOp, fallbacks: Sequence[MeshWarning]
) -> Interface:
    """Adds the permutes that tiles on a mesh of another device order need."""
    frame, block = solution.graph.root, function.body.block
    old_return, new_return = frame.function.body.block.last_op, block.last_op
    assert old_return is not None and new_return is not None
    arguments: list[GlobalTensor | None] = []
    results: list[GlobalTensor | None] = []
    for old, new in zip(frame.function.args, block.args, strict=True):
        node = frame.values[old].producer if is_tensor(old) else None
        arguments.append(node and _global_tensor(solution, old, node, node.op))
        if node and (moved := _permute(solution, new, node, node.op, entering=True)):
            new.replace_uses_with_if(
                moved.results[0], lambda use, op=moved: use.operation is not op
            )
            block.insert_op_before(moved, block.first_op or new_return)
    for i, old in enumerate(old_return.operands):
        node = frame.uses[old_return, i][0] if is_tensor(old) else None
        results.append(node and _global_tensor(solution, old, node, old.owner))
        if node and (
            moved := _permute(solution, new_return.operands[i], node, old.owner, entering=False)
        ):
            block.insert_op_before(moved, new_return)
            new_return.operands[i] = moved.results[0]
    notes = tuple(f"{place_of(w.position)}: {w.message}" for w in fallbacks)
    return Interface(solution.meshes, tuple(arguments), tuple(results), notes)


def _global_tensor(solution: Solution, value: SSAValue, node: Node, claim: object) -> GlobalTensor:
    if isinstance(claim, ShardOp) and node.pinned:
        return GlobalTensor(shape_of(value), claim.placement)
    return GlobalTensor(shape_of(value), Placement(solution.meshes[0], node.choice.shardings[0]))


def _permute(
    solution: Solution, local: SSAValue, node: Node, claim: object, entering: bool
) -> Operation | None:
    if not isinstance(claim, ShardOp):
        return None
    home, (name, sharding) = solution.prices.mesh, claim.placement
    holders = bring_home(home, find_mesh(claim, name), sharding)[1]
    if holders is None or holders == sorted(holders) or 0 in shape_of(local):
        return None
    ends = [Placement(solution.meshes[0], node.choice.shardings[0]), claim.placement]
    if entering:
        holders = sorted(range(len(holders)), key=holders.__getitem__)
        ends.reverse()
    build = DeviceBuilder(Block(), solution.declaration)
    reason = f"the annotation at {place_of(claim)} is on a mesh that orders the devices differently"
    build.cause = Cause(place_of(claim), shape_of(claim.src), ends[0], ends[1], reason).location()
    build.send_pairs(local, tuple(map(Axis, range(home.rank))), holders)
    assert build.block.last_op is not None
    return build.block.detach_op(build.block.last_op)
