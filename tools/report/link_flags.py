"""Link speeds from the command line, put on the meshes of a partitioned module."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, f64

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.sharding.mesh import Mesh


def _coarser_axes(fine: Mesh, coarse: Mesh) -> list[int] | None:
    """For each axis of `fine`, the axis of `coarse` that it is a part of."""
    if not (fine.is_static and coarse.is_static) or fine.devices != coarse.devices:
        return None
    fine_ends, coarse_ends = (
        [math.prod(mesh.static_shape[: n + 1]) for n in range(mesh.rank)] for mesh in (fine, coarse)
    )
    if not set(coarse_ends) <= {1, *fine_ends}:
        return None
    return [next(n for n, other in enumerate(coarse_ends) if other >= end) for end in fine_ends]


def _per_axis(op: MeshOp, meshes: Sequence[Mesh], given: Sequence[float], flag: str) -> list[float]:
    mesh = op.value
    if len(given) in (1, mesh.rank):
        return list(given) * (mesh.rank // len(given))
    for other in meshes:
        if other.rank == len(given) and (numbers := _coarser_axes(mesh, other)):
            return [given[number] for number in numbers]
    raise MeshError(
        f"{flag} has {len(given)} entries, but @{op.sym_name.data} has rank {mesh.rank}; "
        "give one for each axis, or one for all",
        op,
    )


def set_links(module: ModuleOp, bandwidths: Sequence[float], latencies: Sequence[float]) -> None:
    declarations = [op for op in module.ops if isinstance(op, MeshOp)]
    meshes = [op.value for op in declarations]
    for op in declarations:
        if latencies and not bandwidths and not op.value.bandwidths:
            raise MeshError(f"--latency needs --bandwidth: @{op.sym_name.data} gives none", op)
        flags = {"bandwidths": ("--bandwidth", bandwidths), "latencies": ("--latency", latencies)}
        for name, (flag, given) in flags.items():
            if given:
                speeds = _per_axis(op, meshes, given, flag)
                op.attributes[name] = DenseArrayBase.from_list(f64, speeds)
