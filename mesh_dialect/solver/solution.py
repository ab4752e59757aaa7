"""A solution: every decision about a function, and what it costs by the report's model."""

from functools import cached_property
from math import inf
from typing import NamedTuple

from mesh_dialect.cost.arranging import Arrangement
from mesh_dialect.cost.scheduler import StepTime
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.solver import tuning
from mesh_dialect.solver.graph import Assignment, Node
from mesh_dialect.solver.measuring import Measurement
from mesh_dialect.solver.placing import Outlines
from mesh_dialect.solver.problem import Problem, work_of
from mesh_dialect.solver.regathering import Regatherer

_UNLIMITED = 1 << 62
"""In place of infinity, from which nothing can be subtracted."""


class Rank(NamedTuple):
    """The lower, the better."""

    excess_bytes: float
    """Above the memory limit."""
    overworks: bool
    cost: int


class _Finished(NamedTuple):
    outlines: Outlines
    measurement: Measurement | None
    regatherer: Regatherer | None


class Solution:
    """All else follows from the assignment and the limit, and is worked out when first asked for.

    Ask before the function is rewritten, since the figures are read off its ops.
    """

    def __init__(self, problem: Problem, assignment: Assignment, memory_limit: float = inf) -> None:
        self.problem = problem
        self.assignment = assignment
        self.memory_limit = memory_limit

    def placement(self, node: Node, port: int) -> Placement:
        return Placement(self.problem.meshes[0], self.assignment[node].shardings[port])

    def assignment_for(self, problem: Problem) -> Assignment | None:
        """In a problem whose nodes correspond. None if that does not allow one of the choices."""
        assignment = {}
        for old, node in zip(self.problem.graph.nodes, problem.graph.nodes, strict=True):
            model = self.assignment[old]
            is_alike = len(model.shares) == len(problem.propagated[node].shares)
            choice = node.signature.choice(model.shares, model.kind) if is_alike else None
            if choice is None or not (choice is problem.propagated[node] or node.allows(choice)):
                return None
            assignment[node] = choice
        return assignment

    @cached_property
    def _finished(self) -> _Finished:
        """Each round of drops can open the next, as by moving a gather into a nested loop."""
        outlines = Outlines(self.problem, self.assignment)
        if self.memory_limit == inf:
            return _Finished(outlines, None, None)
        measurement = Measurement(outlines)
        regatherer = None
        for _ in range(tuning.DROP_ROUNDS):
            peak = measurement.usage.peak
            if peak <= self.memory_limit:
                break
            regatherer = regatherer or Regatherer(outlines)
            if not regatherer.drop_copies(measurement, self.memory_limit):
                break
            after = Measurement(outlines)
            if after.usage.peak >= peak:  # These gathers would be repeated for nothing.
                regatherer.undo()
                break
            measurement = after
        return _Finished(outlines, measurement, regatherer)

    def within(self, limit: float) -> "Solution":
        """The same assignment under a limit. This solution has none."""
        if limit == inf:
            return self
        limited = Solution(self.problem, self.assignment, limit)
        if self.peak_bytes <= limit:
            limited._finished = _Finished(self.outlines, self.measurement, None)
        return limited

    def finish(self) -> None:
        """Takes the remaining decisions now, ahead of a change to the function."""
        _ = self._finished

    @property
    def outlines(self) -> Outlines:
        return self._finished.outlines

    @cached_property
    def measurement(self) -> Measurement:
        return self._finished.measurement or Measurement(self.outlines)

    @property
    def regathers(self) -> bool:
        regatherer = self._finished.regatherer
        return regatherer is not None and regatherer.count > 0

    @property
    def peak_bytes(self) -> int:
        return self.measurement.usage.peak

    @property
    def excess_bytes(self) -> float:
        return 0 if self.memory_limit == inf else max(self.peak_bytes - self.memory_limit, 0)

    @cached_property
    def arrangement(self) -> Arrangement:
        """What `mesh-schedule` will make of it. That may raise the peak, but only to the limit."""
        machine = self.problem.costs.machine
        assert machine is not None
        return self.measurement.arranged(machine, min(self.memory_limit, _UNLIMITED))

    @property
    def step(self) -> StepTime:
        return self.arrangement.step

    @cached_property
    def summed_cost(self) -> int:
        """As `Problem.summed_cost`, with the gathers that are repeated to save memory."""
        regatherer = None if self.memory_limit == inf else self._finished.regatherer
        return self.problem.summed_cost(self.assignment) + (regatherer.cost if regatherer else 0)

    @cached_property
    def rank(self) -> Rank:
        """On a machine the cost is the scheduled step, and otherwise what the collectives send."""
        costs = self.problem.costs
        cost = costs.of_seconds(self.step.seconds) if costs.machine else self.summed_cost
        return Rank(self.excess_bytes, work_of(self.assignment) > self.problem.work_limit, cost)

    def bytes_by_step(self) -> list[int]:
        """What is held at each step of the graph."""
        by_step = [0] * (self.problem.graph.steps + 2)
        for held, _, time in self.measurement.levels:
            step = min(max(time, 0), len(by_step) - 1)
            by_step[step] = max(by_step[step], held)
        return by_step
