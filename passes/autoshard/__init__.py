"""`mesh-autoshard`: from a plain program and a number of devices to a mesh and annotations."""

import os
import sys
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.diagnostics import MeshError, errors_at, warn
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.symbols import meshes_of, symbol_names, unused_name
from mesh_dialect.ir.types import is_dynamic
from mesh_dialect.limits import MAX_DEVICES
from mesh_dialect.passes.annotate import refuse_to_replace_applied_plan
from mesh_dialect.passes.annotate.naming import entry_function
from mesh_dialect.passes.atomic import move_contents
from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.activations import activations_of
from mesh_dialect.passes.autoshard.annotating import Annotated, annotate
from mesh_dialect.passes.autoshard.copies import MESH_NAME, Program
from mesh_dialect.passes.autoshard.explaining import (
    Row,
    explain_choice,
    explain_failure,
    explain_peak,
    rows_of,
)
from mesh_dialect.passes.autoshard.exporting import Shardings
from mesh_dialect.passes.autoshard.mesh_search import devices_that_would_do
from mesh_dialect.passes.autoshard.recipe_search import PLAIN, RecipeSearch, Wishes
from mesh_dialect.passes.autoshard.trials import Figures, Trial
from mesh_dialect.passes.buffers import restore_buffers
from mesh_dialect.passes.partition import Forecast, PartitionPass
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.passes.recipe import AS_WRITTEN, Recipe, check_microbatches
from mesh_dialect.passes.support.importing import convert_annotations, import_functions
from mesh_dialect.progress import Progress
from mesh_dialect.solver.waste import waste_in
from mesh_dialect.units import format_bytes, format_seconds

if TYPE_CHECKING:  # A step on one mesh does not pay for loading the pipelines.
    from mesh_dialect.passes.autoshard.dealing import Dealing

_LOSS_ON_SLOW_LINKS = 0.05
"""Stages are tried if the step loses this share of its time, on links of several kinds."""
_LOSS_ON_LIKE_LINKS = 1 / 3


@dataclass(frozen=True)
class Found:
    recipe: Recipe
    rewritten: FuncOp
    """The user's function after `recipe`. The annotations are of its values."""
    annotated: Annotated
    shardings: Shardings
    explanation: str
    without_inner: Figures
    """Of partitioning with only the arguments and results annotated."""

    @property
    def module(self) -> ModuleOp:
        return self.annotated.copy.module


@dataclass(frozen=True)
class FoundStages:
    dealing: "Dealing"
    module: ModuleOp
    """A copy of the user's, after the recipe and with the annotations."""
    explanation: str


def _check_devices(devices: int | None) -> None:
    if devices is not None and not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"devices must be between 1 and {MAX_DEVICES}")


def check_stages(stages: int | None) -> None:
    if stages is not None and (stages < 1 or stages is True):
        raise ValueError("stages must be a positive number")


def _read(
    function: FuncOp, devices: int | None, options: PartitionPass, is_even: bool, keeps_mesh: bool
) -> Program:
    if options.machine is None:
        raise MeshError("give a machine, as in machine=h100-80gb", function)
    with errors_at(function):
        _check_devices(devices)
    return Program(function, devices, options, is_even, keeps_mesh)


def autoshard(
    function: FuncOp,
    devices: int | None,
    options: PartitionPass,
    is_even: bool = False,
    keeps_mesh: bool = False,
    wishes: Wishes = PLAIN,
    prefers_plain: bool = False,
    splits_inputs: bool = False,
) -> Found:
    """On one mesh. Leaves the function's module as it is. With `is_even` no argument or result is
    padded, as JAX requires. With `keeps_mesh` a mesh that the program has keeps its shape. With
    `splits_inputs` tokens and the like arrive split, even if the step then gathers them."""
    with Progress().showing("reading the program"):
        plain = _read(function, devices, options, is_even, keeps_mesh)
        trials = RecipeSearch(plain, wishes).run(prefers_plain)
        return _on_one_mesh(function, trials, (), splits_inputs)


def _stages_may_help(search: RecipeSearch, best: Figures) -> bool:
    """A bound: they do all the work, hold all the state, and send there and back."""
    plain = search.plain
    machine = plain.options.target
    assert machine is not None
    if plain.given is not None or plain.devices == 1 or search.wishes.stages == 1:
        return False
    if best.excess_bytes:
        return search.state < search.room
    has_slower_links = (machine.links[0].devices or plain.devices) < plain.devices
    notable = _LOSS_ON_SLOW_LINKS if has_slower_links else _LOSS_ON_LIKE_LINKS
    round_trip = 2 * (machine.links[0].startup + machine.links[0].latency)
    return search.least_seconds + round_trip < (1 - notable) * best.seconds


def _refuse_stages(plain: Program, stages: int) -> None:
    function = plain.original.function
    if plain.given is not None:
        raise MeshError("stages need a step without a mesh or annotations of its own", function)
    if plain.devices % stages:
        raise MeshError(f"{stages} stages cannot share {plain.devices} devices equally", function)


def autoshard_with_stages(
    function: FuncOp,
    devices: int | None,
    options: PartitionPass,
    wishes: Wishes,
    is_even: bool = False,
    keeps_mesh: bool = False,
) -> Found | FoundStages:
    """As `autoshard`, or as a pipeline where that is better or is asked for."""
    with Progress().showing("reading the program"):
        plain = _read(function, devices, options, is_even, keeps_mesh)
        search = RecipeSearch(plain, wishes)
        trials = []
        if wishes.stages and wishes.stages > 1:
            _refuse_stages(plain, wishes.stages)
        else:
            trials = search.run(prefers_plain=False)
            if not _stages_may_help(search, trials[0].figures):
                return _on_one_mesh(function, trials)
        from mesh_dialect.passes.autoshard.stage_search import beats, best_pipelines

        goal = trials[0].figures if trials else None
        pipelines = best_pipelines(search, goal)
        rows = [each.row for each in pipelines]
        if goal and not (pipelines and beats(pipelines[0].figures, goal)):
            return _on_one_mesh(function, trials, rows)
    best = pipelines[0]
    rows = [rows[0], *sorted(rows[1:] + rows_of(trials), key=lambda row: row.figures.rank)]
    if best.figures.excess_bytes:
        advice = "without `stages`, other numbers of stages and of devices are tried"
        raise MeshError(explain_failure(plain, rows, best.warnings, advice), function)
    return FoundStages(best.dealing, best.copy.module, explain_choice(plain, rows, best.warnings))


def _on_one_mesh(
    function: FuncOp,
    trials: Sequence[Trial],
    pipelines: Sequence[Row] = (),
    splits_inputs: bool = False,
) -> Found:
    program = trials[0].program
    annotated, without_inner = annotate(trials[0], splits_inputs)
    first, *others = rows_of(trials)
    for row in pipelines:
        insort(others, row, key=lambda own: own.figures.rank)
    rows = [first._replace(figures=annotated.figures), *others]
    waste = waste_in(trials[0].solution)
    if annotated.figures.excess_bytes:
        failure = explain_failure(program, rows, waste, devices_that_would_do(trials[0]))
        raise MeshError(f"{failure}\n{explain_peak(trials[0])}", function)
    if is_dynamic(function.args):
        warn(
            "a `?` size counts as 1 in the times and the memory by which the solution was chosen; "
            "give the arguments their real sizes for a solution that suits them",
            function,
        )
    meshes = meshes_of(annotated.copy.module)
    shardings = Shardings(function, trials[0].mesh, annotated.interface, meshes)
    explanation = explain_choice(program, rows, waste)
    rewritten = program.original.function
    return Found(program.recipe, rewritten, annotated, shardings, explanation, without_inner)


def _warn_of_what_is_left_out(found: Found, files: str, plan: str | None) -> None:
    if found.recipe != AS_WRITTEN:
        message = f"{files} cannot hold the recipe; the step must be written with {found.recipe}"
        warn(message, found.shardings.function)
    plain = found.without_inner
    best = found.annotated.figures
    if plan and (plain.excess_bytes or plain.seconds > best.seconds * tuning.SAME_TIME):
        warn(
            f"{plan} cannot hold the annotations inside the function; without them a step takes "
            f"{format_seconds(plain.seconds)} and {format_bytes(plain.peak_bytes)}",
            found.shardings.function,
        )


def _write_all(files: dict[str, str], function: FuncOp) -> None:
    """A path that cannot be written is found before any file changes."""
    for path in map(Path, files):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise MeshError(f"cannot write {path}: no such folder, or no permission", function)
    for name, text in files.items():
        try:
            Path(name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise MeshError(f"cannot write {name}: {error.strerror}", function) from None


@dataclass(frozen=True)
class AutoshardPass(PartitioningPass):
    """Chooses a mesh and every sharding, for the least estimated step time within memory.

    It adds the few annotations from which `mesh-partition`, given the same options, finds that
    solution. Those that the program has are kept. It prints the best meshes to standard error.
    It also chooses the microbatches, what to recompute and the stages of a pipeline, unless those
    options are given.
    """

    name = "mesh-autoshard"

    devices: int | None = None
    """How many there are. The default is the size of the program's own mesh."""
    function: str | None = None
    """The one to shard, if the module has several public functions and no @main."""
    write_plan: str | None = None
    """A path, for the shardings of the arguments and results as a TOML plan."""
    write_specs: str | None = None
    """A path, for the same as `PartitionSpec`s in Python, all even, with the activations' too."""
    microbatches: int | None = None
    """How many parts the batch runs in. 1 leaves it whole, and the default is to choose."""
    stages: int | None = None
    """Of a pipeline. 1 keeps the step on one mesh, and the default is to choose."""
    quiet: bool = False
    """Do not print the meshes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_devices(self.devices)
        check_microbatches(self.microbatches)
        check_stages(self.stages)
        if (self.stages or 1) > 1 and (self.write_plan or self.write_specs):
            raise ValueError("write-plan and write-specs cannot hold stages")
        if self.write_plan and self.write_plan == self.write_specs:
            raise ValueError("write-plan and write-specs name the same file")

    def applies_to(self, module: ModuleOp) -> bool:
        return True

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        for path in filter(None, (self.write_plan, self.write_specs)):
            refuse_to_replace_applied_plan(path, module)
        convert_annotations(ctx, module)
        function = entry_function(module, self.function, module)
        import_functions(module, [function], {op.name for op in all_ops(module)})
        options = Forecast.of(self)
        wishes = Wishes(self.microbatches, self.recompute, self.stages)
        if self.write_plan or self.write_specs:
            found = self._export(function, options, wishes, symbol_names(module))
        else:
            found = autoshard_with_stages(function, self.devices, options, wishes)
        if not self.quiet:
            print(found.explanation, file=sys.stderr)
        move_contents(found.module, module)
        restore_buffers(module)

    def _export(
        self, function: FuncOp, options: PartitionPass, wishes: Wishes, taken_names: set[str]
    ) -> Found:
        found = autoshard(
            function,
            self.devices,
            options,
            is_even=bool(self.write_specs),
            wishes=wishes,
            prefers_plain=True,
            splits_inputs=bool(self.write_specs),
        )
        files = {}
        if self.write_plan:
            files[self.write_plan] = found.shardings.as_plan(unused_name(MESH_NAME, taken_names))
        if self.write_specs:
            files[self.write_specs] = found.shardings.as_python(activations_of(found.annotated))
        _write_all(files, function)
        _warn_of_what_is_left_out(found, " and ".join(files), self.write_plan)
        return found
