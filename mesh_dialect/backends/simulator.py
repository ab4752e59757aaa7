"""The public `simulate` and `check`, which also take LLVM 22's `shard` dialect."""

from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.passes.support.importing import runnable
from mesh_dialect.runtime.check import Reference
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.mesh_shapes import MeshShape
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.simulator import Run, require_global_signature, run_program


def simulate(
    module: ModuleOp,
    entry: str,
    inputs: Sequence[ArrayLike] | None = None,
    seed: int = 0,
    mesh_shape: MeshShape = None,
    per_device: bool = False,
) -> Run:
    """Runs `entry`: on its mesh if it is partitioned, and otherwise on one device.

    `seed` gives the inputs, if there are none, and the pieces of partial arguments. With
    `per_device`, inputs and results have a leading dimension over the mesh's positions.
    """
    program = Program(runnable(module), entry, mesh_shape, per_device)
    require_global_signature(program)
    program.check_memory()
    return run_program(program, prepared_inputs(program, inputs, seed), seed)


def check(
    original_module: ModuleOp,
    partitioned_module: ModuleOp,
    entry: str,
    inputs: Sequence[ArrayLike] | None = None,
    seed: int = 0,
    mesh_shape: MeshShape = None,
) -> Run:
    """Simulates `entry` of both modules, and raises a MeshError unless they agree.

    If the original is hand-written per-device code, the two are compared device by device.
    """
    original = Program(runnable(original_module), entry)
    per_device = original.is_hand_written
    program = Program(runnable(partitioned_module), entry, mesh_shape, per_device, original)
    require_global_signature(program)
    original = original.like(program)
    program.check_memory()
    original.check_memory()
    arrays = prepared_inputs(program, inputs, seed, original)
    reference = Reference(original, arrays, seed)
    run = run_program(program, arrays, seed)
    return replace(run, notes=reference.compare(program, run.results))
