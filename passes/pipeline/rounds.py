"""Writing a loop out by its table, as software pipelining does.

In each phase, the rounds in which all ops work stay a loop, which carries what later rounds read.
Those before and after it are written out, and their number does not grow with the microbatches.
"""

from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, carries_of
from mesh_dialect.passes.pipeline.stacking import Stacks
from mesh_dialect.passes.pipeline.tables import Table
from mesh_dialect.rules.local.scalars import INDEX, ScalarBuilder

_Copies = dict[tuple[SSAValue, int], SSAValue]
"""By a value of the body and a microbatch."""


class _Phase:
    def __init__(self, loop: scf.ForOp, table: Table[Operation], names_carries: bool) -> None:
        self.loop = loop
        self.table = table
        self.names_carries = names_carries
        self.makers: dict[SSAValue, Operation] = {
            result: op for op in table.starts for result in op.results
        }
        """For a carried value, that is the op which makes it for the next microbatch."""
        self.carries = [carry for carry in carries_of(loop) if carry.yielded in self.makers]
        self.becomes: dict[SSAValue, list[SSAValue]] = {}
        self.kept_for: dict[SSAValue, list[Operation]] = {}
        """The ops that must have taken a microbatch before its copy of a value can go."""
        for carry in self.carries:
            self.makers[carry.argument] = self.makers[carry.yielded]
            self.becomes.setdefault(carry.yielded, []).append(carry.argument)
            self.kept_for[carry.argument] = [self.makers[carry.yielded]]
        for op in table.starts:
            for value in filter(self.makers.__contains__, op.operands):
                self.kept_for.setdefault(value, []).append(op)

    def _held_before(self, round_: int) -> list[tuple[SSAValue, int]]:
        done = {op: self.table.done_before(op, round_) for op in self.table.starts}
        held = []
        for value, readers in self.kept_for.items():
            made = done[self.makers[value]] + isinstance(value, BlockArgument)
            oldest = min(map(done.__getitem__, readers))
            held += ((value, microbatch) for microbatch in reversed(range(oldest, made)))
        return held

    def _write_round(
        self, block: Block, round_: int, copies: _Copies, number: Callable[[int], SSAValue]
    ) -> None:
        """`number` gives a microbatch's number as a value."""
        counter = self.loop.body.block.args[0]
        for op, microbatch in self.table.round(round_):
            values: dict[SSAValue, SSAValue] = {
                value: copies[value, microbatch] for value in op.operands if value in self.makers
            }
            if counter in op.operands:
                values[counter] = number(microbatch)
            copy = op.clone(values)
            block.add_op(copy)
            for result, own in zip(op.results, copy.results, strict=True):
                copies[result, microbatch] = own
                for carried in self.becomes.get(result, ()):
                    copies[carried, microbatch + 1] = own

    def _write_loop(
        self, build: ScalarBuilder, rounds: range, group: int, copies: _Copies
    ) -> tuple[scf.ForOp, _Copies]:
        """Returns it with the copies in its body, which is written as its first trip.

        A trip has `rounds.step` rounds, in which each op takes `group` microbatches.
        """
        held = self._held_before(rounds.start)
        body = Block(arg_types=[INDEX, *(value.type for value, _ in held)])
        inside = builder_at(self.loop.location, body)
        inner: _Copies = dict(zip(held, body.args[1:], strict=True))
        if self.names_carries:
            for (value, _), argument in inner.items():
                argument.name_hint = value.name_hint

        first = inside.times(body.args[0], group)

        def number(microbatch: int) -> SSAValue:
            return inside.index(inside.plus(first, microbatch - rounds.start * group))

        second_trip = rounds.start + rounds.step
        for round_ in range(rounds.start, second_trip):
            self._write_round(body, round_, inner, number)
        inside.add(scf.YieldOp(*(inner[key] for key in self._held_before(second_trip))))
        trips = range(rounds.start, rounds.start + len(rounds))
        loop = append_loop(build, trips, [copies[key] for key in held], body)
        copies.update(zip(self._held_before(rounds.stop), loop.results, strict=True))
        return loop, inner

    def write(self, stacks: Stacks) -> None:
        """Ahead of the old loop, whose results it takes over as far as it computes them."""
        build = builder_at(self.loop.location)
        table = self.table
        microbatches = table.microbatches
        pace = table.pace_of(next(iter(table.starts)))
        period = pace.laps * pace.group
        first = max(table.round_of(op, pace.first_regular) for op in table.starts)
        drained = min(table.round_of(op, microbatches) for op in table.starts)
        steady = range(first, first + max(drained - first, 0) // period * period, period)
        end = 1 + max(table.round_of(op, microbatches - 1) for op in table.starts)
        copies: _Copies = {(carry.argument, 0): carry.initial for carry in self.carries}
        for round_ in range(first):
            self._write_round(build.block, round_, copies, build.index)
        loop, inner = self._write_loop(build, steady, pace.group, copies) if steady else (None, {})
        for round_ in range(steady.stop, end):
            self._write_round(build.block, round_, copies, build.index)
        Rewriter.inline_block(build.block, InsertPoint.before(self.loop))
        for carry in self.carries:
            carry.result.replace_all_uses_with(copies[carry.argument, microbatches])
        if loop is not None:
            stacks.add_to(loop, {old: new for (old, batch), new in inner.items() if batch == 0})


def write_rounds(driver: FuncOp, loop: scf.ForOp, table: Table[Operation]) -> None:
    """Replaces `loop`. If there are several phases, the ops of each must all start together."""
    tables = table.phases()
    phases = [_Phase(loop, each, names_carries=len(tables) == 1) for each in tables]
    phase_of = {value: phase for phase in phases for value in phase.makers}
    own_phase = {op: phase for phase in phases for op in phase.table.starts}
    read_later = [
        (value, op)
        for op in table.starts
        for value in op.operands
        if phase_of.get(value, own_phase[op]) is not own_phase[op]
    ]
    stacks = Stacks(driver, loop, table.microbatches, read_later)
    for phase in phases:
        phase.write(stacks)
    Rewriter.erase_op(loop)
