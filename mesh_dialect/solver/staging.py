"""A stage's outline as the driver will run it: in tasks, and with the microbatches interleaved.

`mesh-localize` moves each reshard into a task, and `mesh-schedule-stages` adds the stacks. Here the
same rules are applied to lines.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from xdsl.ir import Block

from mesh_dialect.analysis.pipeline_hosts import Guests, Reshard, guests_by_host
from mesh_dialect.analysis.pipeline_marks import Turn, far_end_of, turn_of
from mesh_dialect.analysis.pipeline_stacks import stack_fragments
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.resharding.transfer import TransferPlan, plan_transfer
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.local_code import tile_type
from mesh_dialect.solver.outline import (
    AliasLine,
    Copy,
    Line,
    Operand,
    Outline,
    PlainLine,
    ReshardLine,
    StackLine,
    lines_in,
)
from mesh_dialect.solver.placing import Outlines

_LAST_POSITION = 1 << 62


@dataclass(eq=False, repr=False)
class Step:
    """Of a stage, in the driver."""

    turn: Turn
    runs: int
    """How often, over all trips of the loops around it."""
    inputs: list[Operand]
    results: list[Operand]


@dataclass(eq=False, repr=False)
class Task(Step):
    lines: list[Line]
    """With those of its callee in place of the call, and without a terminator."""


@dataclass(eq=False, repr=False)
class TransferEnd(Step):
    """The sending one has an input, and the receiving one a result."""

    line: PlainLine


class Carry(NamedTuple):
    initial: Operand
    argument: Operand
    yielded: Operand
    result: Operand


@dataclass(eq=False, repr=False)
class Loop(Step):
    trips: int
    body: list[Step]
    carries: list[Carry]
    allocations: dict[int, Task] = field(default_factory=dict)
    """By phase, the task that makes the stacks which it fills."""


def _is_transfer_end(line: Line) -> bool:
    return type(line) is PlainLine and far_end_of(line.op) is not None


def _inlined(line: Line) -> list[Line]:
    if type(line) is not PlainLine or line.callee is None:
        return [line]
    *lines, end = line.callee.lines
    entering = AliasLine(line.inputs, line.callee.arguments, line.time)
    return [entering, *lines, AliasLine(end.inputs, line.results, end.time)]


def _task(lines: Sequence[Line], turn: Turn, runs: int) -> Task:
    results = dict.fromkeys(result for line in lines for result in line.results)
    inputs = dict.fromkeys(own for line in lines for own in line.inputs if own not in results)
    inlined = [inner for line in lines for inner in _inlined(line)]
    return Task(turn, runs, list(inputs), list(results), inlined)


def _turns(lines: Sequence[Line]) -> dict[Line, Turn]:
    """The task of a reshard has no turn of its own, and runs just ahead of the next step."""
    marked = {line: turn_of(line.op) if type(line) is PlainLine else None for line in lines}
    last = max(filter(None, marked.values()), default=Turn(0, 0, 0))
    following = last._replace(position=_LAST_POSITION)
    turns = {}
    for line in reversed(lines):
        turns[line] = marked[line] or following
        if not (_is_transfer_end(line) and line.results):
            following = turns[line]
    return turns


def _reshards_in(lines: Sequence[Line]) -> dict[Line, Reshard[Line]]:
    makers = {result: line for line in lines for result in line.results}
    users: dict[Operand, list[Line]] = defaultdict(list)
    for line in lines:
        for inner in lines_in(line):
            for operand in inner.inputs:
                users[operand].append(line)
    reshards: dict[Line, Reshard[Line]] = {}
    for line in lines:
        if type(line) is ReshardLine:
            source, target = line.ends
            reduces = bool(source.placement.sharding.partial)
            reshards[line] = Reshard(makers.get(source), users[target], reduces)
    return reshards


class Staging:
    def __init__(self, outlines: Outlines) -> None:
        self.tasks: list[Task] = []
        self.ends: list[TransferEnd] = []
        self.aliases: dict[Operand, Operand] = {}
        """The operand of each reshard that needs no task, by its result."""
        self._outlines = outlines
        self._problem = outlines.problem
        root = outlines.root
        received = self._problem.graph.received
        self._stand_ins: set[Operand] = {
            own for own in root.arguments if type(own) is Copy and own.value in received
        }
        self.arguments = [own for own in root.arguments if own not in self._stand_ins]
        self.results = root.lines[-1].inputs
        self._read: set[Operand] = set()
        """What is read outside of the task that makes it."""
        self.steps = self._steps(root, 1)
        for step in (*self.tasks, *self.ends):
            self._read.update(step.inputs)
        for task in self.tasks:
            task.results = [result for result in task.results if result in self._read]

    def plan_of(self, line: PlainLine, copy: Copy) -> TransferPlan:
        """Of the transfer that has `copy` at the end for which `line` stands."""
        costs = self._problem.costs
        far = far_end_of(line.op)
        assert far is not None
        here = costs.mesh, costs.shardings[copy.sharding]
        there = find_mesh(line.op, far.mesh), far.sharding
        source, target = (there, here) if line.results else (here, there)
        tensor = copy.value.tensor
        return plan_transfer(
            *source, *target, tensor.shape, tensor.element_bytes, machine=costs.machine
        )

    def _steps(self, outline: Outline, runs: int) -> list[Step]:
        lines = self._lines_that_stay(outline)
        turns = _turns(lines)
        calls = {
            line
            for line in lines
            if type(line) is PlainLine and line.callee and not _is_transfer_end(line)
        }
        guests = guests_by_host(lines, calls, _reshards_in(lines))
        steps: list[Step] = []
        for line in lines:
            if line in calls:
                own = guests.get(line) or Guests()
                steps.append(self._add_task([*own.before, line, *own.after], turns[line], runs))
            elif line in guests and self._is_idle(guests[line].after):
                self.aliases.update((own.results[0], own.inputs[0]) for own in guests[line].after)
                self._read.update(own.inputs[0] for own in guests[line].after)
            elif line in guests:
                steps.append(self._add_task(guests[line].after, turns[line], runs))
            elif type(line) is PlainLine and line.bodies:
                steps.append(self._loop(line, turns[line], runs))
            elif type(line) is PlainLine and line.callee:
                self.ends.append(TransferEnd(turns[line], runs, line.inputs, [*line.results], line))
                steps.append(self.ends[-1])
        self._read.update(outline.lines[-1].inputs)
        return sorted(steps, key=lambda step: (step.turn.phase, step.turn.position))

    def _add_task(self, lines: Sequence[Line], turn: Turn, runs: int) -> Task:
        self.tasks.append(_task(lines, turn, runs))
        return self.tasks[-1]

    def _is_idle(self, reshards: Sequence[Line]) -> bool:
        """Whether they only change how a sharding is spelled."""
        read = self._problem.fragments.of_reshard
        return all(type(line) is ReshardLine and len(read(line).items) == 1 for line in reshards)

    def _lines_that_stay(self, outline: Outline) -> list[Line]:
        """A transfer can deliver any sharding, so it needs no reshard but for a partial value."""
        reads = Counter(operand for line in outline.walk() for operand in line.inputs)
        reshards = {line.results[0]: line for line in outline.lines if type(line) is ReshardLine}
        needless: set[Line] = set()
        lines: list[Line] = []
        for line in outline.lines:
            if type(line) is not PlainLine or not _is_transfer_end(line):
                if type(line) is ReshardLine and line.inputs[0] in self._stand_ins:
                    self._stand_ins.add(line.results[0])
                else:
                    lines.append(line)
            elif line.results:
                lines += self._arrival(line)
            else:
                (sent,) = line.inputs
                while sent in reshards and reads[sent] == 1:
                    needless.add(reshards[sent])
                    (sent,) = reshards[sent].inputs
                lines += self._departure(line, sent)
        return [line for line in lines if line not in needless]

    def _departure(self, line: PlainLine, sent: Operand) -> list[Line]:
        assert type(sent) is Copy
        if not sent.placement.sharding.partial:
            return [replace(line, inputs=[sent])]
        whole = self._copy_of(sent, self.plan_of(line, sent).departure)
        return [ReshardLine([sent], [whole], line.time), replace(line, inputs=[whole])]

    def _arrival(self, line: PlainLine) -> list[Line]:
        (wanted,) = line.results
        assert type(wanted) is Copy
        if not wanted.placement.sharding.partial:
            return [replace(line, inputs=[])]
        whole = self._copy_of(wanted, self.plan_of(line, wanted).arrival)
        arrival = replace(line, inputs=[], results=[whole])
        return [arrival, ReshardLine([whole], [wanted], line.time)]

    def _copy_of(self, copy: Copy, sharding: Sharding) -> Copy:
        number = self._problem.costs.id_of(sharding)
        return Copy(copy.value, number, self._outlines.placement(number))

    def _loop(self, line: PlainLine, turn: Turn, runs: int) -> Loop:
        (body,) = line.bodies
        trips = trip_count(line.op) or 0
        initial = line.inputs[len(line.inputs) - len(line.results) :]
        self._read.update(initial)
        carries = [*map(Carry, initial, body.arguments[1:], body.lines[-1].inputs, line.results)]
        steps = self._steps(body, runs * trips)
        loop = Loop(turn, runs, initial, [*line.results], trips, steps, carries)
        self._add_stacks(loop, line.time)
        return loop

    def _add_stacks(self, loop: Loop, time: int) -> None:
        """What a later phase reads has a row for each microbatch."""
        phases = {result: step.turn.phase for step in loop.body for result in step.results}
        phases.update(
            [(c.argument, phases[c.yielded]) for c in loop.carries if c.yielded in phases]
        )
        readers: dict[Operand, list[Step]] = defaultdict(list)
        for step in loop.body:
            for operand in step.inputs:
                if phases.get(operand, step.turn.phase) != step.turn.phase:
                    readers[operand].append(step)
        for row, later in readers.items():
            self._add_stack(loop, row, phases[row], later, time)

    def _add_stack(
        self, loop: Loop, row: Operand, phase: int, readers: Sequence[Step], time: int
    ) -> None:
        if isinstance(row, Copy):
            costs = self._problem.costs
            row_type = tile_type(costs.mesh, row.value.ssa, costs.shardings[row.sharding])
        else:
            row_type = row.type
        fragments = stack_fragments(row_type, loop.trips)
        stack = Carry(*Block(arg_types=[fragments.stack_type] * 4).args)
        loop.carries.append(stack)
        self._read.update(stack)
        if phase not in loop.allocations:
            loop.allocations[phase] = self._add_task([], loop.turn, loop.runs)
        allocation = loop.allocations[phase]
        allocation.lines.append(StackLine([], [stack.initial], time, fragments.allocate))
        allocation.results.append(stack.initial)
        host = self._storing_task(loop, row, phase)
        stored_at = host.lines[-1].time if host.lines else time
        store = StackLine([row, stack.argument], [stack.yielded], stored_at, fragments.store)
        host.lines.append(store)
        host.inputs.append(stack.argument)
        host.results.append(stack.yielded)
        for reader in readers:
            reader.inputs = [operand for operand in reader.inputs if operand is not row]
            if isinstance(reader, Task):
                load = StackLine([stack.result], [row], reader.lines[0].time, fragments.load)
                reader.lines.insert(0, load)
                reader.inputs.append(stack.result)
            else:
                assert type(reader) is TransferEnd and type(row) is Copy
                reader.inputs = [replace(row)]
                load = StackLine([stack.result], reader.inputs, reader.line.time, fragments.load)
                task = self._add_task([load], reader.turn, reader.runs)
                loop.body.insert(loop.body.index(reader), task)

    def _storing_task(self, loop: Loop, row: Operand, phase: int) -> Task:
        """The one that makes `row`, or else one that reads it, or else a new one."""
        for step in loop.body:
            is_near = row in step.results or row in step.inputs
            if isinstance(step, Task) and step.turn.phase == phase and is_near:
                return step
        task = self._add_task([], Turn(phase, 0, _LAST_POSITION), loop.runs * loop.trips)
        task.inputs.append(row)
        loop.body.append(task)
        return task
