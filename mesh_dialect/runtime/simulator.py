"""Runs a function on simulated devices: global arrays in, global arrays and counts out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.runtime.lockstep import LockStep, ReplicaGroups
from mesh_dialect.runtime.numbers import Arrays
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results


@dataclass(frozen=True)
class Run:
    """The counts are those of the busiest device, with every loop trip."""

    results: list[np.ndarray]
    bytes_sent: Fraction
    collectives: int
    """`mesh.all_slice` sends nothing, and is not counted."""
    devices: tuple[int, ...]
    """The global ids of the devices that held data, in the mesh's order."""
    largest_buffer: int
    """The bytes of the largest value on any device."""
    replica_groups: list[ReplicaGroups]
    """For each collective that ran, in the order in which they were first reached."""
    notes: list[str] = field(default_factory=list)
    """What a check that passed could not compare."""
    bytes_by_device: dict[int, Fraction] = field(default_factory=dict)
    """What each device sent, by its global id."""


def require_global_signature(program: Program) -> None:
    if program.is_hand_written and not program.per_device:
        raise MeshError(
            f"@{program.name} is per-device code without a record of its global arguments; "
            "run it with --per-device",
            program.function,
        )


def run_program(
    program: Program, inputs: Arrays, seed: int = 0, on_op: Callable[[], None] | None = None
) -> Run:
    """`inputs` are those that `prepared_inputs` gave."""
    lock_step = LockStep(program, on_op)
    results = join_results(program, lock_step.run(Tiles(program, inputs, seed)))
    devices = lock_step.devices.values()
    return Run(
        results,
        max(device.bytes_sent for device in devices),
        max(device.collectives for device in devices),
        tuple(lock_step.devices),
        max(device.interpreter.largest_buffer for device in devices),
        list(lock_step.replica_groups.values()),
        bytes_by_device={device.id: device.bytes_sent for device in devices},
    )
