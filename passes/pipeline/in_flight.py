"""The memory that a schedule adds to a stage. The solver sees one microbatch at a time."""

from xdsl.dialects import scf
from xdsl.dialects.func import CallOp

from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.passes.pipeline.projection import Projection, step_of
from mesh_dialect.passes.pipeline.tables import Table, Unit, table_for
from mesh_dialect.solver.graph import Graph


def _units(calls: list[CallOp], projection: Projection) -> list[Unit]:
    numbers: dict[object, int] = {call: number for number, call in enumerate(calls)}
    units = []
    for call in calls:
        makers = {unannotated(value).owner for value in call.operands}
        sources = {numbers[maker] for maker in makers if maker in numbers}
        units.append(Unit(projection.assignment.stage_of[call], sources))
    return units


class InFlight:
    def __init__(self, projection: Projection, schedule: str) -> None:
        self._arrivals = {crossing.step + 1 for crossing in projection.crossings}
        self._senders_run_ahead = schedule == "gpipe"
        """Then the next microbatch arrives while this one is still held."""
        self.tables: dict[int | None, Table[int]] = {}
        """By the step of each task of a pipelined loop. The tables' tasks are steps too."""
        for loop, trips in projection.assignment.trips.items():
            ops = list(loop.body.block.ops)
            if any(isinstance(op, scf.ForOp) for op in ops):
                continue
            calls = [op for op in ops if isinstance(op, CallOp)]
            starts = table_for(schedule, _units(calls, projection), trips).starts
            by_step = {projection.steps[calls[number]]: start for number, start in starts.items()}
            self.tables.update(dict.fromkeys(by_step, Table(trips, by_step)))

    def mark(self, graph: Graph) -> None:
        """Tells the solver what arrives, and how many more of each activation a device keeps."""
        frame = graph.root
        calls = (op for op in frame.function.walk() if isinstance(op, CallOp))
        graph.is_stage = True
        for call in calls:
            if step_of(call) in self._arrivals:
                graph.received.update(frame.values[operand] for operand in call.operands)
            for result in call.results:
                users = (u.operation for u in result.uses if u.operation.parent is call.parent)
                steps = [
                    s for s in map(step_of, (call, *users)) if s is not None and s in self.tables
                ]
                value = frame.values.get(result)
                if steps and value is not None and value.place.loops:
                    value.in_flight = self.tables[steps[0]].others_in_flight(steps)
                    if self._senders_run_ahead and step_of(call) in self._arrivals:
                        value.in_flight += 1
