"""`partition_jit(devices=...)`: we choose the mesh and the shardings, and JAX traces with them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.core import trace_state_clean
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.program import Program, partition_pass_for
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.program import Copy
from mesh_dialect.passes.support.importing import convert_annotations
from mesh_dialect.sharding.mesh import Mesh

Trace = Callable[[Sequence[Any]], Any]
"""Traces the function, given a sharding or None for each array among its arguments."""


def _listed(devices: int | Sequence[Any]) -> list[Any]:
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= jax.device_count():
            raise MeshError(f"devices is {devices}, but JAX has {jax.device_count()}")
        return jax.devices()[:devices]
    listed = list(np.ravel(devices))
    are_devices = all(isinstance(each, jax.Device) for each in listed)
    if not listed or not are_devices or len(set(listed)) < len(listed):
        raise TypeError(f"devices must be a number or a list of distinct devices, not {devices!r}")
    return listed


def _given_mesh(traced: Any, placed: Sequence[Any]) -> Any:
    """That of an array, of `jit`'s options or of `jax.set_mesh`. None if there is none."""
    options = traced._params
    shardings = (*placed, *options["in_shardings"], *options["out_shardings"])
    meshes = [
        *(own.mesh for own in shardings if isinstance(own, NamedSharding)),
        options["ctx_mesh"],
    ]
    return next(
        (own for own in meshes if isinstance(own, jax.sharding.Mesh) and own.size > 1), None
    )


def _with_stated(traced: Any, placed: Sequence[Any], mesh: Any) -> list[Any]:
    """The sharding that the user fixes for each array among the arguments, or None."""
    stated = [
        option if isinstance(option, jax.sharding.Sharding) else own
        for option, own in zip(traced._params["in_shardings"], placed, strict=True)
    ]
    if mesh is None or not mesh.explicit_axes:
        return stated
    if any(not own and aval.shape for own, aval in zip(stated, traced.jaxpr.in_avals, strict=True)):
        warn(
            "on a mesh with explicit axes, shardings are part of the types, so arrays without one "
            "stay replicated; make the mesh with `AxisType.Auto` to have theirs found"
        )
    return [own or NamedSharding(mesh, PartitionSpec()) for own in stated]


class AutoshardedProgram(Program):
    def __init__(
        self,
        trace: Trace,
        committed: Sequence[Any],
        devices: int | Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        listed = _listed(devices)
        options = {"machine": "cpu"} | options if listed[0].platform == "cpu" else options
        # An array on one device says nothing of how to split it.
        placed = [own if own and own.num_devices > 1 else None for own in committed]
        mesh = _given_mesh(traced := trace(placed), placed)
        stated = _with_stated(traced, placed, mesh)
        lowered = (traced if stated == placed else trace(stated)).lower()
        used = list(mesh.devices.flat if mesh else lowered._lowering._device_list or ())
        if len(used) > 1:
            if set(used) != set(listed):
                raise MeshError("the function's shardings are on other devices than `devices`")
            listed = used
        module = read_module(lowered.as_text(debug_info=True), "<jax>")
        convert_annotations(make_context(), module)
        main, partition = find_function(module, "main"), partition_pass_for(listed[0], options)
        if mesh:  # JAX declares a mesh only if an op or an argument that is read names it.
            Copy.of(main).declare(Mesh(mesh.axis_sizes, axis_names=map(str, mesh.axis_names)))
        # JAX cannot combine arrays on different meshes.
        found = autoshard(main, len(listed), partition, is_even=True, keeps_mesh=True)
        self.explanation, shardings = found.explanation, found.shardings
        shape, names = shardings.mesh.static_shape, shardings.axis_names
        mesh = mesh or jax.sharding.Mesh(
            np.reshape(listed, shape), names, axis_types=(AxisType.Auto,) * len(names)
        )
        read = sorted(lowered._lowering.compile_args["kept_var_idx"])
        specs = shardings.specs("argument")
        for number, place in enumerate(read, len(main.args) - len(read)):  # Tokens come first.
            stated[place] = stated[place] or NamedSharding(mesh, PartitionSpec(*specs[number]))

        def annotate(again: ModuleOp) -> None:
            found.annotated.annotations.write(Copy.of(find_function(again, "main"), main))

        # JAX takes its devices from the arguments that are read, or else from the context.
        with jax.set_mesh(mesh) if not read and trace_state_clean() else nullcontext():
            traced = trace([own or NamedSharding(mesh, PartitionSpec()) for own in stated])
        super().__init__(traced, options, annotate)
