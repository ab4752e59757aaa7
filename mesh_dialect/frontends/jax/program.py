"""One traced function, with our per-device program in place of the module that JAX lowered."""

from copy import copy
from functools import cached_property
from typing import Any

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.custom_partitioning import with_user_partitions
from mesh_dialect.frontends.jax.partitioning import Annotate, partition_for_jax
from mesh_dialect.frontends.jax.wrapping import ManualProgram
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.machine.files import preset_for
from mesh_dialect.passes.partition import PartitionPass


def partition_pass_for(device: Any, options: dict[str, Any]) -> PartitionPass:
    # CPU devices stand in for others, so their speeds would mislead.
    known = None if device.platform == "cpu" else preset_for(device.device_kind)
    return PartitionPass(**{"machine": known, **options})


class Program:
    def __init__(
        self, traced: Any, options: dict[str, Any], annotate: Annotate | None = None
    ) -> None:
        lowered = traced.lower()
        devices = list(lowered._lowering._device_list or ())
        if not devices:
            raise MeshError("cannot run on an abstract mesh; give the shardings one with devices")
        platform = devices[0].platform
        self.partition = partition_pass_for(devices[0], options)
        text = lowered.as_text(debug_info=True)
        if "@CustomSPMDPartitioning" in text:
            lowered = with_user_partitions(traced, lowered, self.partition)
            text = lowered.as_text(debug_info=True)
        self.facts, original = lowered._lowering.compile_args, read_module(text, "<jax>")
        self.module = partition_for_jax(original, self.partition, self.facts, annotate)
        self.lowered, self.manual = lowered, None
        # For one device XLA does not lower manual computations.
        if len(devices) > 1 and is_partitioned(find_function(self.module, "main")):
            self.manual = ManualProgram(self.module, len(devices), platform)
            self.lowered = _with_module(lowered, self.manual.in_place_of(original))
        self.jaxpr = traced.jaxpr

    @property
    def stablehlo(self) -> str:
        return self.lowered.as_text()

    @cached_property
    def compiled(self) -> Any:
        return self.lowered.compile()

    @cached_property
    def shardings(self) -> list[Any]:
        """Of each array among the arguments. One that the program never reads has none."""
        return self.lowered.in_tree.flatten_up_to(self.compiled.input_shardings)


def _with_module(lowered: Any, text: str) -> Any:
    """JAX keeps everything else: donation, layouts, callbacks, options, the compilation cache."""
    old = lowered.compiler_ir()
    ours, computation = copy(lowered), copy(lowered._lowering)
    computation._hlo, computation._executable = type(old).parse(text, old.context), None
    ours._lowering = computation
    return ours
