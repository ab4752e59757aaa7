"""The steps of a stage in the order in which they run, with as many trips as decide its peak."""

from collections import defaultdict
from collections.abc import Container, Sequence

from mesh_dialect.analysis.pipeline_memory import StageRun, StageStep
from mesh_dialect.solver.outline import Operand
from mesh_dialect.solver.staging import Carry, Loop, Staging, Step, Task

_SETTLING_TRIPS = 3
"""Once all tasks work: the first trip, one like all that follow, and the last."""

_Trips = tuple[int, ...]
Slot = tuple[Operand, _Trips]
"""A value at run time: an operand, in one trip of each loop around it."""


def _listed_trips(loop: Loop) -> int:
    turn = max((step.turn for step in loop.body), key=lambda own: own.start, default=loop.turn)
    group = turn.pace.group + bool(turn.pace.larger_groups)
    return min(loop.trips, turn.start + _SETTLING_TRIPS * group)


class _Unroller:
    def __init__(self, staging: Staging) -> None:
        self.steps: list[StageStep[Step, Slot]] = []
        self._aliases = staging.aliases
        self._depths: dict[Operand, int] = {}
        """How many loops lie around each operand."""
        self._carries: dict[Operand, Carry] = {}
        """By argument."""
        self._finals: dict[Operand, tuple[Carry, int]] = {}
        """By result, each with the trips that are listed."""
        self._read_block(staging.steps, 0)

    def _read_block(self, steps: Sequence[Step], depth: int) -> None:
        for step in steps:
            self._depths.update(dict.fromkeys(step.results, depth))
            if not isinstance(step, Loop):
                continue
            self._read_block([*step.allocations.values()], depth)
            self._read_block(step.body, depth + 1)
            trips = _listed_trips(step)
            for carry in step.carries:
                self._depths[carry.argument] = depth + 1
                self._depths[carry.result] = depth
                self._carries[carry.argument] = carry
                self._finals[carry.result] = carry, trips

    def slot(self, operand: Operand, trips: _Trips) -> Slot:
        if operand in self._aliases:
            return self.slot(self._aliases[operand], trips)
        trips = trips[: self._depths.get(operand, 0)]
        if operand in self._finals:
            carry, count = self._finals[operand]
            return self.slot(carry.argument, (*trips, count))
        carry = self._carries.get(operand)
        if carry is None:
            return operand, trips
        if trips[-1] == 0:
            return self.slot(carry.initial, trips[:-1])
        return self.slot(carry.yielded, (*trips[:-1], trips[-1] - 1))

    def run(self, step: Step, trips: _Trips) -> None:
        if isinstance(step, Loop):
            self._run_loop(step, trips)
            return
        reads = [self.slot(operand, trips) for operand in step.inputs]
        writes = [(result, trips) for result in step.results]
        self.steps.append(StageStep(step, isinstance(step, Task), reads, writes))

    def _run_loop(self, loop: Loop, trips: _Trips) -> None:
        count = _listed_trips(loop)
        phases: dict[int, list[Step]] = defaultdict(list)
        for step in loop.body:
            phases[step.turn.phase].append(step)
        for phase, steps in sorted(phases.items()):
            if phase in loop.allocations:
                self.run(loop.allocations[phase], trips)
            turns = [(step, microbatch) for step in steps for microbatch in range(count)]
            turns.sort(key=lambda own: own[0].turn.start + own[0].turn.pace.delay(own[1]))
            for step, microbatch in turns:
                self.run(step, (*trips, microbatch))


def unrolled(staging: Staging, given_up: Container[Operand]) -> StageRun[Step, Slot]:
    """The stage may overwrite the arguments that are `given_up`."""
    unroller = _Unroller(staging)
    for step in staging.steps:
        unroller.run(step, ())
    arguments: list[Slot] = [(argument, ()) for argument in staging.arguments]
    kept = [slot for slot in arguments if slot[0] not in given_up]
    results = [unroller.slot(result, ()) for result in staging.results]
    return StageRun(arguments, unroller.steps, [*kept, *results])
