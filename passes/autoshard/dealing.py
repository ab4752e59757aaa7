"""A pipeline that the search proposes, written as a plan, and what partitioning gives for it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.summary import Costs
from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.passes.annotate import annotate
from mesh_dialect.passes.annotate.plan_file import plan_from
from mesh_dialect.passes.autoshard.copies import ModuleCopy, Program
from mesh_dialect.passes.autoshard.explaining import Row
from mesh_dialect.passes.autoshard.layers import Layer, Weights
from mesh_dialect.passes.autoshard.trials import Figures, Trial
from mesh_dialect.passes.partitioning_pass import SCHEDULE
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding, divides


@dataclass(frozen=True)
class Dealing:
    """Which stage gets which layers. Arguments and results go by their positions."""

    recipe: Recipe
    stages: int
    mesh: Mesh
    """Of each stage."""
    runs: int
    """Of layers, on each stage."""
    schedule: str
    homes: dict[Weights, list[tuple[int, int]]]
    """The stage and the number of layers of each run that has some of those weights."""
    shardings: dict[tuple[str, int], Sharding]
    """By side and position."""

    def _entries(self, side: str, positions: Mapping[int, int] | None, axis: str) -> list[Any]:
        entries = []
        for weights, runs in self.homes.items():
            for number in weights.arguments if side == "argument" else weights.results:
                entry: dict[str, Any] = {"position": positions[number] if positions else number}
                entry["mesh"] = [f"{axis}{stage}" for stage, _ in runs]
                if weights.is_stacked:
                    entry |= {"stacked": True, "layers": [count for _, count in runs]}
                if (sharding := self.shardings.get((side, number))) is not None:
                    entry["sharding"] = [[own.number for own in axes] for axes in sharding.split]
                entries.append(entry)
        return entries

    def write(
        self,
        function: FuncOp,
        positions: Mapping[int, int] | None = None,
        device_ids: Sequence[int] | None = None,
    ) -> None:
        """`function` follows the recipe. `positions` says where it has each argument."""
        module = function.parent_op()
        assert isinstance(module, ModuleOp)
        taken = {name.rstrip("0123456789") for name in symbol_names(module)}
        axis = unused_name("stage", taken)
        mesh = {
            "name": unused_name("stages", symbol_names(module)),
            "shape": [self.stages, *self.mesh.static_shape],
            "axis_names": [axis, *(self.mesh.axis_names or ())],
            "stage_axis": axis,
        }
        plan = {
            "function": function.sym_name.data,
            "mesh": mesh | ({"device_ids": [*device_ids]} if device_ids else {}),
            "argument": self._entries("argument", positions, axis),
            "result": self._entries("result", None, axis),
        }
        annotate(module, plan_from(plan))
        if self.schedule != "1f1b":
            function.attributes[SCHEDULE] = StringAttr(self.schedule)


def homes_of(
    layers: Sequence[Layer], cuts: Sequence[int], stages: int
) -> dict[Weights, list[tuple[int, int]]]:
    homes: dict[Weights, list[tuple[int, int]]] = {}
    for run, (start, stop) in enumerate(pairwise(cuts)):
        for weights, own in groupby(layers[start:stop], lambda layer: layer.weights):
            homes.setdefault(weights, []).append((run % stages, len([*own])))
    return {own: runs[::-1] if own.is_reversed else runs for own, runs in homes.items()}


def shardings_in(
    trial: Trial, homes: Mapping[Weights, Sequence[tuple[int, int]]]
) -> dict[tuple[str, int], Sharding]:
    """Those of the weights, as far as they suit each run of a stack."""
    arguments = trial.program.original.function.args
    shardings = {}
    for weights, runs in homes.items():
        placements = {
            ("argument", n): trial.placements.get(arguments[n]) for n in weights.arguments
        }
        placements |= {("result", n): trial.results.get(n) for n in weights.results}
        for key, placement in placements.items():
            if placement is None:
                continue
            split = placement.sharding.split
            rows = split[0] if split and weights.is_stacked else ()
            if all(divides(trial.mesh, rows, count) for _, count in runs):
                shardings[key] = placement.sharding
    return shardings


@dataclass(frozen=True)
class Pipelined:
    dealing: Dealing
    copy: ModuleCopy
    """The user's module, after the recipe and with the annotations."""
    figures: Figures
    warnings: list[MeshWarning]

    @property
    def row(self) -> Row:
        own = self.dealing
        return Row(own.mesh, own.recipe, self.figures, own.stages, own.runs, own.schedule)


def pipelined(program: Program, dealing: Dealing) -> Pipelined:
    """`program` follows the recipe. The figures are the report's."""
    copy = program.original.cloned()
    dealing.write(copy.function)
    options = program.options
    module = copy.cloned().module
    with warnings.catch_warnings(record=True, action="always", category=MeshWarning) as caught:
        options.partition(make_context(), module)
    summary = Costs(options.target).summary(find_function(module, copy.function.sym_name.data))
    assert summary.step is not None and options.limit is not None
    excess = max(summary.peak_bytes - options.limit, 0)
    step = summary.step
    figures = Figures(step.seconds, step.compute_seconds, (), summary.peak_bytes, excess)
    found = [each.message for each in caught or () if isinstance(each.message, MeshWarning)]
    return Pipelined(dealing, copy, figures, found)
