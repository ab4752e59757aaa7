"""`partition_torch`: torch-mlir exports a module or a function, we partition it, and run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mesh_dialect.backends.choice import BACKENDS
from mesh_dialect.diagnostics import MeshError, Position, errors_at
from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.annotate.naming import matches
from mesh_dialect.passes.annotate.plan_file import Entry, PlanFile, read_entry
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.sharding.mesh import Mesh

_PLACE = Position("<shardings>", 1, 1)


def _entry(pattern: str, spec: Sequence[Any], mesh: Mesh) -> Entry:
    split = [list(axes) if type(axes) is tuple else [] if axes is None else axes for axes in spec]
    with errors_at(_PLACE):
        return read_entry({"name": pattern, "sharding": split}, "argument", mesh, _PLACE)


def _by_first_names(entry: Entry, names: list[list[str]]) -> Entry:
    """A plan knows one name for each tensor, and a pattern may match another of a tied weight's."""
    (pattern,) = entry.patterns
    if not any(matches(pattern, own[1:]) for own in names):
        return entry
    positions = [position for position, own in enumerate(names) if matches(pattern, own)]
    return replace(entry, patterns=[], positions=positions)


def _plan(mesh: Mesh, entries: list[Entry], names: list[list[str]]) -> PlanFile:
    sides = {"argument": [_by_first_names(entry, names) for entry in entries], "result": []}
    first_names = {"argument": [own[0] for own in names], "result": []}
    return PlanFile(_PLACE, "main", "mesh", mesh, first_names, sides)


def partition_torch(
    model: Any,
    /,
    *example_args: Any,
    mesh: Mesh | Mapping[str, int] | None = None,
    shardings: Mapping[str, Sequence[Any]] | None = None,
    devices: int | None = None,
    machine: Machine | str | None = None,
    backend: str = "sim",
    pass_options: dict[str, Any] | None = None,
    **example_kwargs: Any,
) -> Any:
    """Partitions an `nn.Module`, or a function of tensors, for inputs like the examples.

    `shardings` maps patterns of the names of parameters and inputs to the mesh axes of each
    dimension, as in `{"*.up_proj.weight": ["model"], "*.down_proj.weight": [None, "model"]}`.
    The first pattern that matches counts, and a tensor that none matches is replicated.
    With `devices` and a `machine`, `mesh-autoshard` chooses the mesh and all that is not given.
    """
    from mesh_dialect.frontends.torch.function import TorchFunction

    if backend not in BACKENDS:
        raise MeshError(f"unknown back end {backend!r}; there are {', '.join(BACKENDS)}")
    if devices is None and (mesh is None or shardings is None):
        raise TypeError("give a `mesh` and `shardings`, or `devices` and a `machine`")
    if mesh is None and shardings is not None:
        raise TypeError("`shardings` name the axes of a `mesh`; give that too")
    plan = None
    if mesh is not None:
        grid = mesh if isinstance(mesh, Mesh) else Mesh(mesh.values(), axis_names=mesh)
        if devices not in (None, grid.size):
            raise MeshError(f"devices is {devices}, but the mesh has {grid.size}")
        given = list((shardings or {}).items())
        if devices is None:
            given.append(("*", ()))
        plan = partial(_plan, grid, [_entry(pattern, spec, grid) for pattern, spec in given])
    partition = PartitionPass(**{"machine": machine, **(pass_options or {})})
    function = TorchFunction(model, plan, devices, partition, backend)
    function.prepare(*example_args, **example_kwargs)
    return function
