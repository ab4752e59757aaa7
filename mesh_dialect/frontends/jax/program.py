"""One traced function, with our per-device program in place of the module that JAX lowered."""

from copy import copy
from functools import cached_property
from typing import Any

from jax.experimental.layout import Format

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.arguments import Arguments
from mesh_dialect.frontends.jax.custom_partitioning import with_user_partitions
from mesh_dialect.frontends.jax.hardware import partition_pass_for
from mesh_dialect.frontends.jax.partitioning import Annotate, partition_for_jax
from mesh_dialect.frontends.jax.ragged import with_ragged_dots
from mesh_dialect.frontends.jax.wrapping import ManualProgram
from mesh_dialect.ir.interface import is_partitioned


def devices_of(lowered: Any) -> list[Any]:
    if not (devices := list(lowered._lowering._device_list or ())):
        raise MeshError("cannot run on an abstract mesh; give the shardings one with devices")
    return devices


class Replacement:
    """Our module for one of JAX's. Like that, it names no devices and no spelling of a sharding."""

    def __init__(
        self,
        traced: Any,
        options: dict[str, Any],
        annotate: Annotate | None = None,
        has_recipe: bool = False,
    ) -> None:
        """On one device JAX's module stays, unless `annotate` also applies a recipe."""
        lowered = traced.lower()
        devices = devices_of(lowered)
        self.partition = partition_pass_for(devices[0], options, devices)
        text = lowered.as_text(debug_info=True)
        if "@CustomSPMDPartitioning" in text:
            lowered = with_user_partitions(traced, self.partition)
            text = lowered.as_text(debug_info=True)
        elif devices[0].platform == "cpu" and "ragged_dot_general" in text:
            text = with_ragged_dots(traced).as_text(debug_info=True)
        facts = lowered._lowering.compile_args
        self._callbacks = {key: facts[key] for key in ("host_callbacks", "keepalive")}
        original = read_module(text, "<jax>")
        self.module = partition_for_jax(original, self.partition, facts, annotate)
        self.manual = None
        self._hlo = theirs = lowered.compiler_ir()
        if (len(devices) > 1 or has_recipe) and is_partitioned(find_function(self.module, "main")):
            self.manual = ManualProgram(self.module, len(devices), devices[0].platform)
            self._hlo = type(theirs).parse(self.manual.in_place_of(original), theirs.context)

    def put_into(self, lowered: Any) -> Any:
        """JAX keeps everything else: donation, layouts, options, the compilation cache."""
        computation = copy(lowered._lowering)
        computation._hlo = self._hlo
        computation._executable = None
        computation.compile_args = computation.compile_args | self._callbacks
        ours = copy(lowered)
        ours._lowering = computation
        return ours


class Program:
    explanation: str | None = None
    """Of what `mesh-autoshard` has chosen."""

    def __init__(self, traced: Any, replacement: Replacement) -> None:
        self.jaxpr = traced.jaxpr
        self.lowered = replacement.put_into(traced.lower())
        self.facts = self.lowered._lowering.compile_args
        self.partition = replacement.partition
        self.module = replacement.module
        self.manual = replacement.manual

    @property
    def stablehlo(self) -> str:
        return self.lowered.as_text()

    @cached_property
    def compiled(self) -> Any:
        return self.lowered.compile()

    @cached_property
    def formats(self) -> list[Any]:
        """Of each array among the arguments, or None if it is never read.

        JAX's own `input_formats` fails on a function that closes over a reference.
        """
        executable = self.compiled._executable
        kept = map(Format, executable._xla_in_layouts, executable._in_shardings)
        by_number = dict(zip(sorted(self.facts["kept_var_idx"]), kept, strict=False))
        first = len(self.lowered._lowering.const_args)
        return [by_number.get(first + n) for n in range(len(self.jaxpr.in_avals))]

    @cached_property
    def _repeatable_call(self) -> Any:
        """None for a program with effects."""
        return self.compiled._executable.create_cpp_call(self.compiled._params)

    def run(self, arguments: Arguments) -> tuple[Any, Any]:
        """The results, and JAX's record of how to repeat the call without us, or None."""
        args, kwargs = arguments.tree.unflatten(arguments.leaves)
        if self._repeatable_call is None:
            return self.compiled(*args, **kwargs), None
        results, shortcut, _ = self._repeatable_call._cache_miss(*args, **kwargs)
        return results, shortcut
