"""What the solver is asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.machine.machine import Machine


class Options(NamedTuple):
    portable: bool = False
    fast_math: bool = False
    memory_limit: int | None = None
    """Without it, the machine's memory or else the default bound holds."""
    machine: Machine | None = None
    exchange: bool = False
    bound_memory: bool = False
    optimize: Callable[[Any], None] = lambda function: None
    """What will rewrite the collectives of the per-device code."""
    mesh: MeshOp | None = None
    """To solve on, in place of the mesh that most annotations name."""
    is_rough: bool = False
    """To compare many meshes: moves price reshards by their direct way, without a search."""
    is_forecast: bool = False
    """To foresee the solution in less time. Only in a large program can the real one be better."""
