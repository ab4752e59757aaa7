"""An SPMD partitioner for xDSL. The names below are the public surface; see docs/api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mesh_dialect.backends.partitioned import PartitionedFunction as PartitionedFunction
    from mesh_dialect.backends.simulator import check as check
    from mesh_dialect.backends.simulator import simulate as simulate
    from mesh_dialect.diagnostics import MeshError as MeshError
    from mesh_dialect.diagnostics import MeshWarning as MeshWarning
    from mesh_dialect.dialects.context import load_dialects as load_dialects
    from mesh_dialect.dialects.printer import print_module as print_module
    from mesh_dialect.dialects.reader import read_module as read_module
    from mesh_dialect.frontends.jax import partition_jit as partition_jit
    from mesh_dialect.frontends.torch import partition_torch as partition_torch
    from mesh_dialect.ir.dialect import MeshDialect as MeshDialect
    from mesh_dialect.machine.machine import Machine as Machine
    from mesh_dialect.passes.annotate import AnnotatePass as AnnotatePass
    from mesh_dialect.passes.autoshard import AutoshardPass as AutoshardPass
    from mesh_dialect.passes.insert_reshards import InsertReshardsPass as InsertReshardsPass
    from mesh_dialect.passes.localize import LocalizePass as LocalizePass
    from mesh_dialect.passes.lower_slices import LowerSlicesPass as LowerSlicesPass
    from mesh_dialect.passes.optimize import OptimizeCollectivesPass as OptimizeCollectivesPass
    from mesh_dialect.passes.partition import PartitionPass as PartitionPass
    from mesh_dialect.passes.partition import SpmdizationPass as SpmdizationPass
    from mesh_dialect.passes.propagation import PropagationPass as PropagationPass
    from mesh_dialect.resharding.plan import Plan as Plan
    from mesh_dialect.resharding.plan import Step as Step
    from mesh_dialect.resharding.planner import plan_resharding as plan_resharding
    from mesh_dialect.resharding.transfer import plan_transfer as plan_transfer
    from mesh_dialect.rules.notation import Window as Window
    from mesh_dialect.rules.registry import register_rule as register_rule
    from mesh_dialect.rules.rule import Rule as Rule
    from mesh_dialect.rules.tile import Tile as Tile
    from mesh_dialect.runtime.kernels.registry import register_kernel as register_kernel
    from mesh_dialect.runtime.simulator import Run as Run
    from mesh_dialect.sharding.mesh import Axis as Axis
    from mesh_dialect.sharding.mesh import Mesh as Mesh
    from mesh_dialect.sharding.op_sharding import OpSharding as OpSharding
    from mesh_dialect.sharding.op_sharding import OpShardingProto as OpShardingProto
    from mesh_dialect.sharding.op_sharding import ShardingType as ShardingType
    from mesh_dialect.sharding.op_sharding import get_op_sharding as get_op_sharding
    from mesh_dialect.sharding.reduction import Reduction as Reduction
    from mesh_dialect.sharding.sharding import Sharding as Sharding

# Loaded on first use: every xDSL tool imports this package at start-up.
_MODULE_OF = {
    "AnnotatePass": "passes.annotate",
    "AutoshardPass": "passes.autoshard",
    "Axis": "sharding.mesh",
    "InsertReshardsPass": "passes.insert_reshards",
    "LocalizePass": "passes.localize",
    "LowerSlicesPass": "passes.lower_slices",
    "Machine": "machine.machine",
    "Mesh": "sharding.mesh",
    "MeshDialect": "ir.dialect",
    "MeshError": "diagnostics",
    "MeshWarning": "diagnostics",
    "OpSharding": "sharding.op_sharding",
    "OpShardingProto": "sharding.op_sharding",
    "OptimizeCollectivesPass": "passes.optimize",
    "PartitionPass": "passes.partition",
    "PartitionedFunction": "backends.partitioned",
    "Plan": "resharding.plan",
    "PropagationPass": "passes.propagation",
    "Reduction": "sharding.reduction",
    "Rule": "rules.rule",
    "Run": "runtime.simulator",
    "Sharding": "sharding.sharding",
    "ShardingType": "sharding.op_sharding",
    "SpmdizationPass": "passes.partition",
    "Step": "resharding.plan",
    "Tile": "rules.tile",
    "Window": "rules.notation",
    "check": "backends.simulator",
    "get_op_sharding": "sharding.op_sharding",
    "load_dialects": "dialects.context",
    "partition_jit": "frontends.jax",
    "partition_torch": "frontends.torch",
    "plan_resharding": "resharding.planner",
    "plan_transfer": "resharding.transfer",
    "print_module": "dialects.printer",
    "read_module": "dialects.reader",
    "register_kernel": "runtime.kernels.registry",
    "register_rule": "rules.registry",
    "simulate": "backends.simulator",
}

__all__ = sorted(_MODULE_OF)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
