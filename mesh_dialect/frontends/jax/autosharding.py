"""`partition_jit(devices=...)`: we choose the mesh and the shardings, and JAX traces with them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.program import Program, partition_pass_for
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.program import Copy
from mesh_dialect.passes.support.importing import convert_annotations

Trace = Callable[[Sequence[Any]], Any]
"""Traces the function, given a sharding or None for each array among its arguments."""


def _listed(devices: int | Sequence[Any]) -> list[Any]:
    if not isinstance(devices, int):
        return list(np.ravel(devices))
    if not 1 <= devices <= jax.device_count():
        raise MeshError(f"devices is {devices}, but JAX has {jax.device_count()}")
    return jax.devices()[:devices]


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
        stated = [own if own and own.num_devices > 1 else None for own in committed]
        lowered = (traced := trace(stated)).lower()
        if len(own := list(lowered._lowering._device_list or ())) > 1:
            if set(own) != set(listed):
                raise MeshError("the function's shardings are on other devices than `devices`")
            listed = own
        module = read_module(lowered.as_text(debug_info=True), "<jax>")
        convert_annotations(make_context(), module)
        main, partition = find_function(module, "main"), partition_pass_for(listed[0], options)
        # JAX cannot combine arrays on different meshes.
        found = autoshard(main, len(listed), partition, is_even=True, keeps_mesh=True)
        self.explanation, shardings = found.explanation, found.shardings
        shape, names = shardings.mesh.static_shape, shardings.axis_names
        given = (*stated, *traced._params["in_shardings"])
        mesh = next((own.mesh for own in given if isinstance(own, NamedSharding)), None)
        mesh = mesh or jax.sharding.Mesh(
            np.reshape(listed, shape), names, axis_types=(AxisType.Auto,) * len(names)
        )
        read = sorted(lowered._lowering.compile_args["kept_var_idx"])
        specs = shardings.specs("argument")
        for number, place in enumerate(read, len(main.args) - len(read)):  # Tokens come first.
            stated[place] = stated[place] or NamedSharding(mesh, PartitionSpec(*specs[number]))

        def annotate(again: ModuleOp) -> None:
            found.annotated.annotations.write(Copy.of(find_function(again, "main"), main))

        replicated = NamedSharding(mesh, PartitionSpec())
        super().__init__(trace([own or replicated for own in stated]), options, annotate)
