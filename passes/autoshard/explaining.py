"""Saying why: the best meshes side by side, or what keeps the program from fitting."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from mesh_dialect.analysis.summary import Costs
from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.cause import place_of
from mesh_dialect.passes.annotate.naming import value_names
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.trials import Figures, Trial
from mesh_dialect.passes.recipe import AS_WRITTEN, Recipe
from mesh_dialect.sharding.mesh import Mesh, format_shape
from mesh_dialect.solver.graph import Value
from mesh_dialect.solver.holdings import footprint_of
from mesh_dialect.units import format_bytes, format_seconds

_MESHES_SHOWN = 5
_TENSORS_SHOWN = 5
_WARNINGS_SHOWN = 5
_NOTABLE_WAITING = 0.2
"""Of the step time."""
_NOTABLE_EXTRA_COMPUTE = 1.1


def _table(rows: Sequence[Sequence[str]], text_columns: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [str.ljust if i in text_columns else str.rjust for i in range(len(widths))]
    cells = (zip(aligned, row, widths, strict=True) for row in rows)
    return [
        "  " + "  ".join(fit(text, width) for fit, text, width in row).rstrip() for row in cells
    ]


class Row(NamedTuple):
    """A candidate, as the table shows it."""

    mesh: Mesh
    """Of a pipeline, that of each stage."""
    recipe: Recipe
    figures: Figures
    stages: int = 1
    runs: int = 1
    schedule: str = "-"

    @property
    def kind(self) -> tuple[Recipe, int, int]:
        return self.recipe, self.stages, self.runs

    @property
    def order(self) -> str:
        return f"{self.schedule} in {self.runs} runs" if self.runs > 1 else self.schedule

    def __str__(self) -> str:
        mesh = f"mesh {format_shape(self.mesh.shape)}"
        if self.stages > 1:
            mesh = f"{self.stages} stages of {mesh}, {self.order},"
        return f"{mesh} with {self.recipe}" if self.recipe != AS_WRITTEN else mesh.rstrip(",")


def rows_of(trials: Sequence[Trial]) -> list[Row]:
    return [Row(trial.mesh, trial.program.recipe, trial.figures) for trial in trials]


def _bound(row: Row, least_compute: float) -> str:
    mesh = row.mesh
    figures = row.figures
    if figures.excess_bytes:
        return f"memory, {format_bytes(figures.excess_bytes)} too much"
    if figures.seconds - figures.compute_seconds > _NOTABLE_WAITING * figures.seconds:
        if row.stages > 1:
            return "communication, and waiting for other stages"
        numbers = figures.busiest_axes
        names = [mesh.axis_names[n] if mesh.axis_names else f"axis {n}" for n in numbers]
        return f"communication along {', '.join(names)}" if names else "communication"
    is_uneven = figures.compute_seconds > _NOTABLE_EXTRA_COMPUTE * least_compute
    return "compute, which it splits less well" if is_uneven else "compute"


def _shown(rows: Sequence[Row]) -> list[Row]:
    """The best of each kind, then the other best, in the order of `rows`."""
    firsts = {row.kind: row for row in reversed(rows)}.values()
    by_interest = sorted(rows, key=lambda row: row not in firsts)
    return sorted(by_interest[:_MESHES_SHOWN], key=rows.index)


def _meshes(rows: Sequence[Row]) -> list[str]:
    shown = _shown(rows)
    has_recipes = any(row.recipe != AS_WRITTEN for row in shown)
    has_stages = any(row.stages > 1 for row in shown)
    chosen = ("mesh", *Recipe._fields * has_recipes, *("stages", "schedule") * has_stages)
    lines: list[Sequence[str]] = [(*chosen, "step", "compute", "waiting", "memory", "bound by")]
    for row in shown:
        least = min(own.figures.compute_seconds for own in shown if own.kind == row.kind)
        step = row.figures.seconds
        compute = row.figures.compute_seconds
        times = map(format_seconds, (step, compute, max(step - compute, 0)))
        memory = format_bytes(row.figures.peak_bytes)
        choices = map(str, (*row.recipe * has_recipes, *(row.stages, row.order) * has_stages))
        lines.append((format_shape(row.mesh.shape), *choices, *times, memory, _bound(row, least)))
    return _table(lines, (0, len(lines[0]) - 1))


def _setting(program: Program) -> str:
    machine = program.options.target
    limit = program.options.limit
    count = program.devices
    assert machine is not None and limit is not None
    return f"{count} {machine.name} device{'s' * (count > 1)} of {format_bytes(limit)}"


def _warnings(program: Program, waste: Sequence[MeshWarning]) -> list[str]:
    """What the chosen solution wastes, and what the estimates guess."""
    notes = [f"{place_of(each.position)}: {each.message}" for each in waste]
    guesses = Costs(program.options.target).caveats(program.original.function)
    notes += (f"{place_of(guess.op)}: {guess.message}" for guess in guesses)
    notes = list(dict.fromkeys(notes))
    lines = [f"  warning: {note}" for note in notes[:_WARNINGS_SHOWN]]
    if len(notes) > _WARNINGS_SHOWN:
        lines.append(
            f"  and {len(notes) - _WARNINGS_SHOWN:,} more warnings, which mesh-report lists"
        )
    return lines


def explain_choice(program: Program, rows: Sequence[Row], waste: Sequence[MeshWarning]) -> str:
    name = program.original.function.sym_name.data
    title = f"@{name} on {_setting(program)} takes {rows[0]}. Estimates for each device:"
    return "\n".join([title, *_meshes(rows), *_warnings(program, waste)])


def explain_peak(trial: Trial) -> str:
    solution = trial.solution
    graph = solution.problem.graph
    held = Counter[Value]()
    by_step = solution.bytes_by_step()
    peak = by_step.index(max(by_step))
    for value in graph.values:
        holdings, drops = footprint_of(value, solution.assignment)
        freed = (each for drop in drops for each in drop.freed)
        held[value] = sum(size for size, first, last in holdings if first <= peak <= last)
        held[value] -= sum(size for size, first, last in freed if first <= peak <= last)
    names = value_names(trial.program.original.function, "argument")
    rows = []
    arguments = dict[SSAValue, list[str]](zip(graph.root.function.args, names, strict=True))
    for value, size in (+held).most_common(_TENSORS_SHOWN):
        assert value.producer is not None
        ssa = value.ssa
        op = value.producer.op
        source = f"from {name_of(op)} at {place_of(op)}"
        if ssa in arguments and graph.root.values.get(ssa) is value:
            source = f"argument {arguments[ssa][0]!r}"
        sharding = solution.assignment[value.producer].shardings[value.port]
        rows.append((format_bytes(size), f"{ssa.type} as {sharding}", source))
    return "\n".join(["The largest tensors at the peak, on one device:", *_table(rows, (1, 2))])


def explain_failure(
    program: Program, rows: Sequence[Row], waste: Sequence[MeshWarning], advice: str
) -> str:
    name = program.original.function.sym_name.data
    least = min(rows, key=lambda row: row.figures.peak_bytes)
    title = (
        f"no solution that we found fits @{name} on {_setting(program)}: the least memory is "
        f"{format_bytes(least.figures.peak_bytes)}, on {least}; {advice}"
    )
    return "\n".join([title, *_meshes(rows), *_warnings(program, waste)])
