"""Our passes by name, and the plugin that offers them to every xDSL tool."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from xdsl.universe import Universe


def _lazy(module: str, name: str) -> Callable[[], Any]:
    return lambda: getattr(import_module(f"mesh_dialect.{module}"), name)


PASSES = {
    "convert-mesh-to-shard": _lazy("passes.mesh_to_shard", "MeshToShardPass"),
    "convert-mesh-to-stablehlo": _lazy("passes.mesh_to_stablehlo", "MeshToStableHLOPass"),
    "convert-sdy-to-mesh": _lazy("passes.sdy_to_mesh", "SdyToMeshPass"),
    "convert-shard-to-mesh": _lazy("passes.shard_to_mesh", "ShardToMeshPass"),
    "mesh-annotate": _lazy("passes.annotate", "AnnotatePass"),
    "mesh-lower-slices": _lazy("passes.lower_slices", "LowerSlicesPass"),
    "mesh-optimize-collectives": _lazy("passes.optimize", "OptimizeCollectivesPass"),
    "mesh-partition": _lazy("passes.partition", "PartitionPass"),
    "mesh-spmdization": _lazy("passes.spmdization", "SpmdizationPass"),
    "sharding-propagation": _lazy("passes.propagation", "PropagationPass"),
    "test-constant-fold": _lazy("passes.constant_fold", "ConstantFoldPass"),
}

# Only `mesh`: a second plugin that offered `stablehlo` or `shard` too would make xDSL raise.
UNIVERSE = Universe(all_dialects={"mesh": _lazy("ir.dialect", "MeshDialect")}, all_passes=PASSES)
