"""The memory that a schedule adds to a stage. The solver sees one microbatch at a time."""

from xdsl.dialects.func import CallOp

from mesh_dialect.passes.pipeline.grouping import Grouping, Task
from mesh_dialect.passes.pipeline.lags import Unit, lags_of, phases_of
from mesh_dialect.passes.pipeline.projection import Projection, step_of
from mesh_dialect.solver.search import Solution


def _units(tasks: list[Task], grouping: Grouping) -> list[Unit]:
    numbers, units = {task: number for number, task in enumerate(tasks)}, []
    for task in tasks:
        sources = (source for op in task.ops for source, _ in grouping.sources(op, task.stage))
        earlier = {grouping.task_of[source] for source in sources} & task.ancestors
        units.append(Unit(task.stage, {numbers[each] for each in earlier}))
    return units


class InFlight:
    def __init__(self, projection: Projection, schedule: str) -> None:
        self.rounds: dict[int | None, int] = {}
        """By step, how many microbatches each task of a loop is behind the first."""
        self.trips: dict[int | None, int] = {}
        grouping = projection.grouping
        for body, trips in projection.layout.trips.items():
            steps = grouping.steps.get(body, [])
            if len(tasks := [step for step in steps if isinstance(step, Task)]) < len(steps):
                continue
            units = _units(tasks, grouping)
            rounds = (
                [p * trips for p in phases_of(units)] if schedule == "gpipe" else lags_of(units)
            )
            for task, behind in zip(tasks, rounds, strict=True):
                self.rounds[task.step], self.trips[task.step] = behind, trips

    def extra_bytes(self, solution: Solution) -> int:
        """Of the activations that a device keeps for other microbatches."""
        frame, total = solution.problem.graph.root, 0
        for result in (
            r for op in frame.function.walk() if isinstance(op, CallOp) for r in op.results
        ):
            call = result.op
            ops = call, *(u.operation for u in result.uses if u.operation.parent is call.parent)
            steps = [step for step in map(step_of, ops) if step in self.rounds]
            if steps and (value := frame.values.get(result)):
                rounds = [self.rounds[step] for step in steps]
                copies = min(max(rounds) - min(rounds), self.trips[steps[0]] - 1)
                total += copies * value.tensor.tile_bytes(value.source(solution.assignment))
        return total
