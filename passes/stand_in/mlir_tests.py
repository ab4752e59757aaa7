"""The passes that upstream's tests of its mesh and shard dialects run."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnrealizedConversionCastOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.ir.interface import INTERFACE, Interface, is_partitioned, read_interface
from mesh_dialect.ir.types import with_shape
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.constant_fold import ConstantFoldPass
from mesh_dialect.passes.lower_slices import LowerSlicesPass
from mesh_dialect.passes.optimize import optimize_collectives
from mesh_dialect.passes.partition import SpmdizationPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass


@dataclass(frozen=True)
class SimplificationsPass(AtomicPass):
    """`mesh-optimize-collectives`, then `test-constant-fold`, on the mesh or the shard dialect."""

    name = "test-mesh-simplifications"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        ShardToMeshPass().apply_in_place(ctx, module)
        optimize_collectives(module)
        ConstantFoldPass().rewrite(ctx, module)


@dataclass(frozen=True)
class AllSliceLoweringPass(AtomicPass):
    """`mesh-lower-slices`, on the mesh or the shard dialect."""

    name = "test-mesh-all-slice-op-lowering"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        ShardToMeshPass().apply_in_place(ctx, module)
        LowerSlicesPass().rewrite(ctx, module)


@dataclass(frozen=True)
class ReshardingTestPass(AtomicPass):
    """`mesh-spmdization`, but functions keep their global types, through unrealized casts."""

    name = "test-mesh-resharding-spmdization"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        SpmdizationPass().apply_in_place(ctx, module)
        for function in [op for op in module.walk() if isinstance(op, FuncOp)]:
            if is_partitioned(function) and (interface := read_interface(function)):
                _restore_signature(function, interface)


def _cast(value: SSAValue, type_: Attribute, place: InsertPoint) -> UnrealizedConversionCastOp:
    cast = UnrealizedConversionCastOp.get([value], [type_])
    Rewriter.insert_op(cast, place)
    return cast


def _restore_signature(function: FuncOp, interface: Interface) -> None:
    body = function.body.block
    end = body.last_op
    assert end is not None
    for i, whole in enumerate(interface.results):
        tile = end.operands[i]
        if whole and (type_ := with_shape(tile.type, whole.shape)) != tile.type:
            end.operands[i] = _cast(tile, type_, InsertPoint.before(end)).results[0]
    for i, whole in reversed([*enumerate(interface.arguments)]):
        tile = body.args[i]
        if whole and (type_ := with_shape(tile.type, whole.shape)) != tile.type:
            cast = _cast(body.insert_arg(type_, i), tile.type, InsertPoint.at_start(body))
            tile.replace_all_uses_with(cast.results[0])
            body.erase_arg(tile)
    function.update_function_type()
    del function.attributes[INTERFACE]
