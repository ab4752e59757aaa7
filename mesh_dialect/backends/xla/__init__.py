"""Runs a per-device program on XLA, through PJRT. It needs the `jax` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.schedule import unroll
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.backends.xla.executable import WARM_UP_CALLS, Executable, local_devices, reporting
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.runtime.driver import absent
from mesh_dialect.sharding.mesh import Mesh


def run_on_xla(
    module: ModuleOp,
    entry: str,
    mesh: Mesh,
    tiles: Sequence[Sequence[np.ndarray]],
    stopwatch: Stopwatch | None = None,
) -> list[list[np.ndarray]]:
    """A `Backend`. Dynamic dimensions take their sizes from `tiles`."""
    function = find_function(module, entry)
    by_id = local_devices(mesh.devices, function)
    held = [tiles[position] for position in range(mesh.size)]
    stopwatch = stopwatch or Stopwatch()
    if is_driver(function):
        by_device = dict(zip(mesh.devices, held, strict=True))
        return _run_driver(module, function, by_id, by_device, stopwatch)
    donors = () if stopwatch.repeat else None  # Each call reads the same arguments.
    executable = Executable(module, entry, mesh, by_id, [tile.shape for tile in held[0]], donors)
    return executable.run_on_tiles(held, stopwatch)


def _run_driver(
    module: ModuleOp,
    driver: FuncOp,
    devices: Mapping[int, Any],
    tiles: Mapping[int, Sequence[np.ndarray]],
    stopwatch: Stopwatch,
) -> list[list[np.ndarray]]:
    import jax

    from mesh_dialect.backends.xla.driver import DriverExecutable

    schedule = unroll(driver)
    meshes = {device: schedule.meshes_with(device) for device in tiles}
    with reporting("run", driver), jax.enable_x64(True):
        arguments = [
            {d: jax.device_put(tiles[d][i], devices[d]) for d in tiles if slot.mesh in meshes[d]}
            for i, slot in enumerate(schedule.arguments)
        ]
        executable = DriverExecutable(module, schedule, devices)
        results = stopwatch.run(
            lambda: jax.block_until_ready(executable.run(arguments)), warm_up=WARM_UP_CALLS
        )
        pairs = list(zip(schedule.results, results, strict=True))
        return [[np.asarray(r[d]) if d in r else absent(slot) for slot, r in pairs] for d in tiles]
