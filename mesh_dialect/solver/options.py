"""What the solver is asked for."""

from typing import NamedTuple

from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.machine.machine import Machine


class Options(NamedTuple):
    portable: bool = False
    fast_math: bool = False
    memory_limit: float | None = None
    """Without it, the machine's memory or else the default bound holds."""
    machine: Machine | None = None
    exchange: bool = False
    bound_memory: bool = False
    mesh: MeshOp | None = None
    """To solve on, in place of the mesh that most annotations name."""
    is_rough: bool = False
    """To compare many meshes: moves price reshards by their direct way, without a search."""
