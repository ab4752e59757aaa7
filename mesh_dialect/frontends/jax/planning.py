"""`partition_jit(devices=...)` for more devices than JAX has: a plan and its report."""

from functools import cached_property
from typing import Any, NoReturn

import jax
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.context import make_context
from mesh_dialect.frontends.jax.searching import search
from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.partition import PartitionPass


def lacks_devices(devices: Any) -> bool:
    return isinstance(devices, int | np.integer) and int(devices) > jax.device_count()


def refuse_to_run(devices: int) -> NoReturn:
    raise MeshError(
        f"devices is {devices}, but JAX has {jax.device_count()}, so nothing can be compiled or "
        "run; a `machine` and example arguments give `.explanation`, `.report()` and `.module`"
    )


def _platform_of(machine: Machine) -> str:
    """JAX lowers some ops, and all fused kernels, for one platform only."""
    if machine.name.startswith("tpu") or any(level.torus for level in machine.links):
        return "tpu"
    return "cpu" if machine.name == "cpu" else "cuda"


class PlannedProgram:
    def __init__(self, traced: Any, devices: int, options: dict[str, Any], wishes: Wishes) -> None:
        self.partition = PartitionPass(**options)
        if self.partition.target is None:
            refuse_to_run(devices)
        lowered = traced.lower(lowering_platforms=(_platform_of(self.partition.target),))
        found = search(lowered, int(devices), self.partition, wishes)
        self.explanation = found.explanation
        self._annotated = found.module

    @cached_property
    def module(self) -> ModuleOp:
        self.partition.apply(make_context(), self._annotated)
        return self._annotated
