"""Each shard op becomes its mesh op, and each sharding value an attribute."""

from xdsl.dialects import shard
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.shard import (
    MESH_NAMES,
    NeighborsLinearIndicesOp,
    ShardShapeOp,
    UpdateHaloOp,
)
from mesh_dialect.dialects.verifier import verify_module
from mesh_dialect.ir.attributes import Placement, ReductionAttr
from mesh_dialect.ir.dialect import MeshDialect
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.shard_to_mesh.halos import (
    Attributes,
    block_attributes,
    check_blocks,
    lower_neighbors,
    lower_shard_shape,
    lower_update_halo,
    mark_signature,
)
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding

_MESH_OPS = {op.name: op for op in MeshDialect.operations}
_SHARDING_SOURCES = ("shard.sharding", "shard.get_sharding")
_SHARDING_USERS = ("shard.shard", "shard.shard_shape")
_HALO_OPS = ("shard.update_halo", "shard.neighbors_linear_indices")
_ON_BUFFERS_TOO = ("shard.all_reduce", "shard.update_halo")
_NO_VALUES = "a sharding as a value is not supported"


def shard_to_mesh(module: ModuleOp) -> None:
    for op in module.walk():
        _refuse_unsupported(op)
    for op in [op for op in module.walk() if op.name == "shard.get_sharding"]:
        annotation = op.operands[0].owner
        if not isinstance(annotation, shard.ShardOp):
            raise MeshError("shard.get_sharding needs the result of a shard.shard", op)
        Rewriter.replace_op(op, [], [annotation.sharding])
    ops = [_on_tensors(op) for op in [*module.walk()] if op.name.startswith("shard.")]
    for op in ops:
        if op.name not in _SHARDING_SOURCES + _SHARDING_USERS + _HALO_OPS:
            _replace(op, _renamed(op))
    placements: dict[SSAValue, tuple[Placement, Attributes]] = {}
    for op in ops:
        if isinstance(op, shard.ShardingOp):
            placements[op.results[0]] = _placement(op)
        elif op.name == "shard.shard":
            placement, blocks = placements[op.operands[1]]
            annotation = ShardOp(op.operands[0], placement, "annotate_for_users" in op.properties)
            _replace(op, annotation)
            annotation.attributes.update(blocks)
            check_blocks(annotation)
        elif isinstance(op, ShardShapeOp):
            lower_shard_shape(op, *placements[op.sharding])
        elif isinstance(op, UpdateHaloOp):
            lower_update_halo(op)
        elif isinstance(op, NeighborsLinearIndicesOp):
            lower_neighbors(op)
    if any(blocks for _, blocks in placements.values()):
        for function in (op for op in module.walk() if isinstance(op, FuncOp)):
            mark_signature(function)
    for sharding in placements:
        assert isinstance(sharding, OpResult)
        if sharding.first_use is None:
            Rewriter.erase_op(sharding.op)
    verify_module(module)


def _on_tensors(op: Operation) -> Operation:
    if op.name not in _ON_BUFFERS_TOO or all(map(is_tensor, (op.operands[0], op.results[0]))):
        return op
    from mesh_dialect.passes.buffers.collectives import on_contents

    return on_contents(op)


def _is_sharding(type_: Attribute) -> bool:
    return type_.name == "shard.sharding"


def _refuse_unsupported(op: Operation) -> None:
    if isinstance(op, FuncOp) and any(map(_is_sharding, op.function_type.inputs)):
        raise MeshError(f"{_NO_VALUES}, but @{op.sym_name.data} takes one", op)
    may_take_one = op.name in (*_SHARDING_USERS, "func.return")
    if not may_take_one and any(map(_is_sharding, op.operand_types)):
        raise MeshError(f"{_NO_VALUES}, but {op.name} takes one", op)
    for value in op.operands:
        is_known = isinstance(value, OpResult) and value.op.name in _SHARDING_SOURCES
        if _is_sharding(value.type) and not is_known:
            raise MeshError(f"{_NO_VALUES}; it must come straight from a shard.sharding", op)


def _replace(old: Operation, new: Operation) -> None:
    new.attributes, new.location = old.attributes, old.location
    Rewriter.replace_op(old, new)


def _renamed(op: Operation) -> Operation:
    name = MESH_NAMES.get(op.name, op.name.replace("shard.", "mesh.", 1))
    properties = {MESH_NAMES.get(key, key): value for key, value in op.properties.items()}
    if isinstance(kind := properties.get("reduction"), shard.ReductionKindAttr):
        properties["reduction"] = ReductionAttr(Reduction(kind.data.value))
    if not ints(op, "source", ()):  # xDSL reads a missing one as empty
        properties.pop("source", None)
    return _MESH_OPS[name].create(
        operands=op.operands, result_types=op.result_types, properties=properties
    )


def _placement(op: shard.ShardingOp) -> tuple[Placement, Attributes]:
    name = op.grid.root_reference.data
    sharding = Sharding(axes.get_values() for axes in op.split_axes.axes)
    try:
        sharding.check(find_mesh(op, name), None, f"@{name}")
    except (ValueError, VerifyException) as error:
        raise MeshError(str(error), op) from None
    return Placement(name, sharding), block_attributes(op, Placement(name, sharding))
