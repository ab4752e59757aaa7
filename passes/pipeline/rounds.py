"""Writing a loop out by its table, as software pipelining does.

In each phase, the rounds in which all ops work stay a loop, which carries what later rounds read.
Those before and after it are written out, and their number does not grow with the microbatches.
"""

from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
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
        self.made_in: dict[SSAValue, int] = {
            result: start for op, start in table.starts.items() for result in op.results
        }
        """The round in which a value's copy for microbatch 0 is made."""
        self.carries = [carry for carry in carries_of(loop) if carry.yielded in self.made_in]
        self.becomes: dict[SSAValue, list[SSAValue]] = {}
        self.kept_for: dict[SSAValue, int] = {}
        """How many rounds later it is last read."""
        for carry in self.carries:
            self.made_in[carry.argument] = self.made_in[carry.yielded] - 1
            self.becomes.setdefault(carry.yielded, []).append(carry.argument)
            self.kept_for[carry.argument] = 1
        for op, start in table.starts.items():
            for value in filter(self.made_in.__contains__, op.operands):
                self.kept_for[value] = max(self.kept_for.get(value, 0), start - self.made_in[value])

    def _held_before(self, round_: int) -> list[tuple[SSAValue, int]]:
        return [
            (value, round_ - age - self.made_in[value])
            for value, rounds in self.kept_for.items()
            for age in range(1, rounds + 1)
        ]

    def _write_round(
        self, block: Block, round_: int, copies: _Copies, number: Callable[[int], SSAValue]
    ) -> None:
        """`number` gives a microbatch's number as a value."""
        counter = self.loop.body.block.args[0]
        for op, microbatch in self.table.round(round_):
            values: dict[SSAValue, SSAValue] = {
                value: copies[value, microbatch] for value in op.operands if value in self.made_in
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
        self, build: ScalarBuilder, rounds: range, copies: _Copies
    ) -> tuple[scf.ForOp, _Copies]:
        """Returns it with the copies in its body, which is written as its first round."""
        held = self._held_before(rounds.start)
        body = Block(arg_types=[INDEX, *(value.type for value, _ in held)])
        inside = builder_at(self.loop.location, body)
        inner: _Copies = dict(zip(held, body.args[1:], strict=True))
        if self.names_carries:
            for (value, _), argument in inner.items():
                argument.name_hint = value.name_hint

        def number(microbatch: int) -> SSAValue:
            return inside.index(inside.plus(body.args[0], microbatch - rounds.start))

        self._write_round(body, rounds.start, inner, number)
        inside.add(scf.YieldOp(*(inner[key] for key in self._held_before(rounds.start + 1))))
        loop = append_loop(build, rounds, [copies[key] for key in held], body)
        copies.update(zip(self._held_before(rounds.stop), loop.results, strict=True))
        return loop, inner

    def write(self, stacks: Stacks) -> None:
        """Ahead of the old loop, whose results it takes over as far as it computes them."""
        build = builder_at(self.loop.location)
        microbatches = self.table.microbatches
        last_start = max(self.table.starts.values())
        steady = range(last_start, microbatches)
        copies: _Copies = {(carry.argument, 0): carry.initial for carry in self.carries}
        for round_ in range(last_start):
            self._write_round(build.block, round_, copies, build.index)
        loop, inner = self._write_loop(build, steady, copies) if steady else (None, {})
        for round_ in range(max(last_start, microbatches), microbatches + last_start):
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
    phase_of = {value: phase for phase in phases for value in phase.made_in}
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
