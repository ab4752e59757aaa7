"""Software pipelining, as for 1F1B: in each round, the ops of a loop work on different trips.

The rounds in which all of them work stay a loop, which carries what later rounds read. Those before
and after it are written out. Their number depends on the lags alone.
"""

from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, carries_of
from mesh_dialect.rules.local.scalars import INDEX, ScalarBuilder

_Copies = dict[tuple[SSAValue, int], SSAValue]
"""By a value of the body and a trip."""


class _Rotation:
    def __init__(self, loop: scf.ForOp, trips: int, lags: dict[Operation, int]) -> None:
        self.loop, self.trips, self.lags = loop, trips, lags
        self.counter = loop.body.block.args[0]
        self.carries = carries_of(loop)
        self.made_in: dict[SSAValue, int] = {r: lag for op, lag in lags.items() for r in op.results}
        """The round in which a value's copy for trip 0 is made."""
        self.becomes: dict[SSAValue, list[SSAValue]] = {}
        self.kept_for: dict[SSAValue, int] = {}
        """How many rounds later it is last read."""
        for carry in self.carries:
            self.made_in[carry.argument] = self.made_in[carry.yielded] - 1
            self.becomes.setdefault(carry.yielded, []).append(carry.argument)
            self.kept_for[carry.argument] = 1
        for op, lag in lags.items():
            for value in filter(self.made_in.__contains__, op.operands):
                self.kept_for[value] = max(self.kept_for.get(value, 0), lag - self.made_in[value])

    def _held_before(self, round_: int) -> list[tuple[SSAValue, int]]:
        return [
            (value, round_ - age - self.made_in[value])
            for value, rounds in self.kept_for.items()
            for age in range(1, rounds + 1)
        ]

    def _write_round(
        self, block: Block, round_: int, copies: _Copies, counter: Callable[[int], SSAValue]
    ) -> None:
        for op, lag in self.lags.items():
            if not 0 <= (trip := round_ - lag) < self.trips:
                continue
            values: dict[SSAValue, SSAValue] = {
                v: copies[v, trip] if v in self.made_in else v for v in op.operands
            }
            if self.counter in values:
                values[self.counter] = counter(trip)
            block.add_op(copy := op.clone(values))
            for result, own in zip(op.results, copy.results, strict=True):
                copies[result, trip] = own
                copies.update(
                    ((carried, trip + 1), own) for carried in self.becomes.get(result, ())
                )

    def _write_steady_state(self, build: ScalarBuilder, first: int, copies: _Copies) -> None:
        held = self._held_before(first)
        body = Block(arg_types=[INDEX, *(value.type for value, _ in held)])
        inside, own = (
            builder_at(self.loop.location, body),
            dict(zip(held, body.args[1:], strict=True)),
        )
        for (value, _), argument in own.items():
            argument.name_hint = value.name_hint

        def counter(trip: int) -> SSAValue:
            return inside.index(inside.plus(body.args[0], trip - first))

        inner: _Copies = {**own}
        self._write_round(body, first, inner, counter)
        inside.add(scf.YieldOp(*(inner[key] for key in self._held_before(first + 1))))
        loop = append_loop(build, range(first, self.trips), [copies[key] for key in held], body)
        copies.update(zip(self._held_before(self.trips), loop.results, strict=True))

    def write(self) -> None:
        build, depth = builder_at(self.loop.location), max(self.lags.values())
        copies: _Copies = {(carry.argument, 0): carry.initial for carry in self.carries}
        for round_ in range(depth):
            self._write_round(build.block, round_, copies, build.index)
        if depth < self.trips:
            self._write_steady_state(build, depth, copies)
        for round_ in range(max(depth, self.trips), self.trips + depth):
            self._write_round(build.block, round_, copies, build.index)
        Rewriter.inline_block(build.block, InsertPoint.before(self.loop))
        Rewriter.replace_op(self.loop, [], [copies[c.argument, self.trips] for c in self.carries])


def overlap_trips(loop: scf.ForOp, trips: int, lags: dict[Operation, int]) -> None:
    """`lags` has the ops in the order of a round. In round k, an op works on trip k - lag."""
    _Rotation(loop, trips, lags).write()
