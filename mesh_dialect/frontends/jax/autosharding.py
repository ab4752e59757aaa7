"""`partition_jit(devices=...)`: we choose the mesh and the shardings, and JAX traces with them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.core import trace_state_clean
from jax.ref import AbstractRef
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.backends.xla.hardware import in_physical_order
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.frontends.jax.hardware import partition_pass_for
from mesh_dialect.frontends.jax.program import Program, Replacement
from mesh_dialect.frontends.jax.searching import search
from mesh_dialect.frontends.jax.staged_program import StagedProgram, runs_on_sub_meshes
from mesh_dialect.passes.autoshard import FoundStages
from mesh_dialect.passes.autoshard.copies import ModuleCopy
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.recipe import AS_WRITTEN

Trace = Callable[[Sequence[Any]], Any]
"""Traces the function, given a sharding or None for each array among its arguments."""


def _listed(devices: int | Sequence[Any]) -> list[Any]:
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= jax.device_count():
            raise MeshError(f"devices is {devices}, but JAX has {jax.device_count()}")
        return in_physical_order(jax.devices())[:devices]
    listed = list(np.ravel(devices))
    are_devices = all(isinstance(each, jax.Device) for each in listed)
    if not listed or not are_devices or len(set(listed)) < len(listed):
        raise TypeError(f"devices must be a number or a list of distinct devices, not {devices!r}")
    return listed


def _types(traced: Any) -> list[Any]:
    """Of the arguments. Inside another `jit`, the values that it closes over come before them."""
    return traced.jaxpr.in_avals[len(traced._consts) :]


def _require_placed_references(traced: Any, placed: Sequence[Any]) -> None:
    for number, (aval, sharding) in enumerate(zip(_types(traced), placed, strict=True)):
        if isinstance(aval, AbstractRef) and sharding is None:
            raise MeshError(
                f"array {number} of the arguments is a Ref on one device, and `devices` cannot "
                "move a Ref; make it from an array that lies on a mesh of these devices"
            )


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
    options = traced._params["in_shardings"][len(traced._consts) :]
    stated = [
        option if isinstance(option, jax.sharding.Sharding) else own
        for option, own in zip(options, placed, strict=True)
    ]
    if mesh is None or not mesh.explicit_axes:
        return stated
    if any(not own and aval.shape for own, aval in zip(stated, _types(traced), strict=True)):
        warn(
            "on a mesh with explicit axes, shardings are part of the types, so arrays without one "
            "stay replicated; make the mesh with `AxisType.Auto` to have theirs found"
        )
    return [own or NamedSharding(mesh, PartitionSpec()) for own in stated]


def _positions_read(traced: Any, lowered: Any, arguments: int) -> dict[int, int]:
    """Where `@main` has each array that it reads. Tokens and closed-over values come first."""
    facts = lowered._lowering.compile_args
    tokens = arguments - len(facts["global_in_avals"])
    closed_over = len(lowered._lowering.const_args) + len(traced._consts)
    kept = enumerate(sorted(facts["kept_var_idx"]), tokens)
    return {place - closed_over: position for position, place in kept if place >= closed_over}


def _can_have_stages(traced: Any, lowered: Any) -> bool:
    """We run a pipeline's executables ourselves, from one process and on plain arrays."""
    is_closed = not traced._consts and not lowered._lowering.const_args
    return is_closed and runs_on_sub_meshes(traced.jaxpr) and jax.process_count() == 1


def _in_stages(
    found: FoundStages, traced: Any, lowered: Any, listed: Sequence[Any], options: dict[str, Any]
) -> StagedProgram:
    kept = sorted(lowered._lowering.compile_args["kept_var_idx"])

    def place(module: ModuleOp) -> None:
        rewritten = found.dealing.recipe.apply(find_function(module, "main"))
        found.dealing.write(rewritten, dict(enumerate(kept)), [device.id for device in listed])

    program = StagedProgram(traced, [None] * len(traced.jaxpr.in_avals), place, options)
    program.explanation = found.explanation
    return program


def autosharded(
    trace: Trace,
    placed: Sequence[Any],
    devices: int | Sequence[Any],
    options: dict[str, Any],
    wishes: Wishes,
) -> Program | StagedProgram:
    listed = _listed(devices)
    options = {"machine": "cpu"} | options if listed[0].platform == "cpu" else options
    traced = trace(placed)
    if len(listed) > 1:
        _require_placed_references(traced, placed)
    mesh = _given_mesh(traced, placed)
    stated = _with_stated(traced, placed, mesh)
    lowered = (traced if stated == placed else trace(stated)).lower()
    used = list(mesh.devices.flat if mesh else lowered._lowering._device_list or ())
    if len(used) > 1:
        if set(used) != set(listed):
            raise MeshError("the function's shardings are on other devices than `devices`")
        listed = used
    if not _can_have_stages(traced, lowered):
        if (wishes.stages or 1) > 1:
            raise MeshError("`stages` needs one process, and a function of arrays without effects")
        wishes = wishes._replace(stages=1)
    partition = partition_pass_for(listed[0], options, listed)
    found = search(lowered, len(listed), partition, wishes, mesh)
    if isinstance(found, FoundStages):
        return _in_stages(found, traced, lowered, listed, options)
    shardings = found.shardings
    shape = shardings.mesh.static_shape
    names = shardings.axis_names
    mesh = mesh or jax.sharding.Mesh(
        np.reshape(listed, shape), names, axis_types=(AxisType.Auto,) * len(names)
    )
    read = _positions_read(traced, lowered, len(shardings.function.args))
    specs = shardings.specs("argument")
    for place, number in read.items():
        stated[place] = stated[place] or NamedSharding(mesh, PartitionSpec(*specs[number]))

    def annotate(again: ModuleOp) -> None:
        rewritten = found.recipe.apply(find_function(again, "main"))
        found.annotated.annotations.write(ModuleCopy.of(rewritten, found.rewritten))

    # JAX takes its devices from the arguments that are read, or else from the context.
    with jax.set_mesh(mesh) if not read and trace_state_clean() else nullcontext():
        traced = trace([own or NamedSharding(mesh, PartitionSpec()) for own in stated])
    program = Program(traced, Replacement(traced, options, annotate, found.recipe != AS_WRITTEN))
    program.explanation = found.explanation
    return program
