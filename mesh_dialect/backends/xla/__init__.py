"""Runs a per-device program on XLA, through PJRT. It needs the `jax` extra."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.backends.xla.executable import Executable, import_jax
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.sharding.mesh import Mesh


def run_on_xla(
    module: ModuleOp, entry: str, mesh: Mesh, tiles: Sequence[Sequence[np.ndarray]]
) -> list[list[np.ndarray]]:
    """A `Backend`. Dynamic dimensions take their sizes from `tiles`."""
    function = find_function(module, entry)
    jax = import_jax(max(mesh.devices) + 1, function)
    by_id = {device.id: device for device in jax.local_devices()}
    if missing := [device for device in mesh.devices if device not in by_id]:
        raise MeshError(
            f"the mesh needs device {missing[0]}, but XLA has {len(by_id)} on "
            f"{jax.default_backend()}; for CPU devices set JAX_PLATFORMS=cpu and "
            f"JAX_NUM_CPU_DEVICES={max(mesh.devices) + 1}",
            function,
        )
    held = [tiles[position] for position in range(mesh.size)]
    executable = Executable(module, entry, mesh, by_id, [tile.shape for tile in held[0]])
    return executable.run_on_tiles(held)
