"""Staying within a memory limit by gathering a tensor again rather than keeping it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from mesh_dialect.analysis.donation import donated
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.rules.registry import is_repeatable
from mesh_dialect.solver import tuning
from mesh_dialect.solver.measuring import Measurement
from mesh_dialect.solver.outline import (
    BarrierLine,
    Copy,
    Line,
    Operand,
    OpLine,
    Outline,
    PlainLine,
    ReshardLine,
    lines_in,
)
from mesh_dialect.solver.placing import Outlines

if TYPE_CHECKING:
    from numpy import ndarray


class _Chain(NamedTuple):
    """Gathers and ops of one input, which make a copy from a smaller one."""

    root: Copy
    lines: list[Line]
    cost: int


class _Remaking(NamedTuple):
    """A chain runs again ahead of the first of `users`, which are lines of `block`."""

    block: Outline
    users: Sequence[Line]


@dataclass(frozen=True, eq=False)
class _Drop:
    """The option to let go of a copy for a while."""

    copy: Copy
    chain: _Chain
    cost: int
    saving: int
    freed: list[slice]
    """Of a measurement's levels."""
    remakings: list[_Remaking]

    def frees(self, position: int) -> bool:
        return any(span.start <= position < span.stop for span in self.freed)


def _size(copy: Copy) -> int:
    return copy.value.tensor.extent(copy.sharding).size


def _data(line: Line) -> list[Copy]:
    """The tensors that it reads, other than constants."""
    copies = (own for own in line.inputs if type(own) is Copy and own.value.producer)
    return list(dict.fromkeys(copies))


class _Drops:
    """Lists the drops that one measurement leaves open."""

    def __init__(self, outlines: Outlines, measurement: Measurement) -> None:
        self._outlines = outlines
        self._buffers = measurement.buffers
        self._first: dict[Line, int] = {}
        self._last: dict[Line, int] = {}
        self._calls: Counter[Outline] = Counter()
        for position, level in enumerate(measurement.levels):
            line = level.item.origin
            self._first.setdefault(line, position)
            self._last[line] = position
            if type(line) is PlainLine and line.callee is not None:
                self._calls[line.callee] += 1
        given_up = donated(outlines.problem.graph.root.function)
        self._kept = {a for i, a in enumerate(outlines.root.arguments) if i not in given_up}

    def all(self) -> Iterator[_Drop]:
        return self._in_block(self._outlines.root, 1)

    def _end(self, line: Line) -> int:
        """The last position of `line`, with its bodies or its callee."""
        inner = (*line.bodies, line.callee) if type(line) is PlainLine else ()
        is_own = (block for block in inner if block is not None and self._calls[block] < 2)
        ends = [self._last.get(block.lines[-1], 0) for block in is_own]
        return max([self._last[line], *ends])

    def _users(self, block: Outline) -> dict[Operand, list[Line]]:
        """The lines of `block` that read each tensor, themselves or in their bodies."""
        users: dict[Operand, list[Line]] = defaultdict(list)
        for line in block.lines:
            if line not in self._first:
                continue
            inputs = line.inputs
            if type(line) is PlainLine:
                inputs = [own for inner in lines_in(line) for own in inner.inputs]
            for operand in inputs:
                readers = users[operand]
                if not readers or readers[-1] is not line:
                    readers.append(line)
        return users

    def _in_block(self, block: Outline, runs: int) -> Iterator[_Drop]:
        users = self._users(block)
        chains: dict[Copy, _Chain] = {}
        for line in block.lines:
            if type(line) is PlainLine:
                for inner, times in self._inner_blocks(line):
                    yield from self._in_block(inner, runs * times)
            elif (chain := self._extended(line, chains)) is not None:
                copy = line.results[0]
                assert type(copy) is Copy
                chains[copy] = chain
                if line in self._first:
                    yield from self._of_copy(block, runs, copy, chain, users)

    def _inner_blocks(self, line: PlainLine) -> list[tuple[Outline, int]]:
        """With how often each runs. A callee that several calls share stays as it is."""
        if line.callee is not None:
            return [(line.callee, 1)] if self._calls[line.callee] == 1 else []
        flow = self._outlines.problem.fragments.lister.flow(line.op)
        return list(zip(line.bodies, flow.runs, strict=False)) if flow else []

    def _extended(self, line: Line, chains: dict[Copy, _Chain]) -> _Chain | None:
        """The chain that ends in `line` and starts from the smallest copy."""
        is_reshard = type(line) is ReshardLine
        if not is_reshard and chains.keys().isdisjoint(line.inputs):
            return None
        data = _data(line)
        if len(data) != 1 or len(line.results) != 1 or type(line.results[0]) is not Copy:
            return None
        source = data[0]
        result = line.results[0]
        chain = chains.get(source)
        if source.placement.sharding.partial:
            return None
        if type(line) is OpLine:
            is_simple = not (line.choice.cost or line.instance.absorbed) and is_repeatable(line.op)
            if (
                chain is None
                or not is_simple
                or len(chain.lines) >= tuning.LONGEST_REGATHERED_CHAIN
            ):
                return None
            return chain._replace(lines=[*chain.lines, line])
        if not is_reshard:
            return None
        cost = source.value.tensor.cost(source.sharding, result.sharding)
        if chain is not None and _size(chain.root) < _size(source):
            return _Chain(chain.root, [*chain.lines, line], chain.cost + cost)
        return _Chain(source, [line], cost) if _size(source) < _size(result) else None

    def _held_for(self, chain: _Chain, users: dict[Operand, list[Line]]) -> int:
        """The bytes that stay in memory only for the sake of the chain's result."""
        for line in reversed(chain.lines):
            copy = line.results[0]
            if line is not chain.lines[-1] and len(users[copy]) > 1:
                return 0
            buffer = self._buffers[copy]
            if buffer.producer is None or not buffer.producer.is_free or line is chain.lines[0]:
                return buffer.size
        return 0

    def _of_copy(
        self, block: Outline, runs: int, copy: Copy, chain: _Chain, users: dict[Operand, list[Line]]
    ) -> Iterator[_Drop]:
        held = self._held_for(chain, users)
        root = chain.root
        is_outer = self._buffers[root].listing is not self._buffers[copy].listing
        root_end = self._first[users[root][-1]] if users[root] else 0
        readers = users[copy]
        for number, reader in enumerate(readers):
            start = self._end(readers[number - 1]) + 1 if number else self._first[chain.lines[-1]]
            stop = self._first[reader]
            is_root_held = is_outer or root in self._kept or root_end >= stop
            saving = held if is_root_held else held - _size(root)
            if saving <= 0:
                continue
            # Unless an earlier reader needs it, the first gather goes.
            cost = chain.cost * runs * bool(number)
            before = slice(start, stop)
            if stop > (start if number else self._last[chain.lines[-1]] + 1):
                yield _Drop(
                    copy, chain, cost, saving, [before], [_Remaking(block, readers[number:])]
                )
            if type(reader) is PlainLine and is_loop(reader.op) and copy not in reader.inputs:
                drop = _Drop(copy, chain, cost - chain.cost * runs, saving, [before], [])
                yield self._in_each_trip(drop, block, runs, reader, readers[number + 1 :])

    def _in_each_trip(
        self, drop: _Drop, block: Outline, runs: int, loop: PlainLine, later: list[Line]
    ) -> _Drop:
        cost = drop.cost
        start = drop.freed[0].start
        freed = []
        remakings = []
        for body, trips in self._inner_blocks(loop):
            if readers := self._users(body)[drop.copy]:
                cost += drop.chain.cost * runs * trips
                freed.append(slice(start, self._first[readers[0]]))
                remakings.append(_Remaking(body, readers))
                start = self._end(readers[-1]) + 1
        freed.append(slice(start, self._first[later[0]] if later else self._end(loop) + 1))
        if later:
            cost += drop.chain.cost * runs
            remakings.append(_Remaking(block, later))
        freed = [span for span in freed if span.start < span.stop]
        return replace(drop, cost=cost, freed=freed, remakings=remakings)


def _cheapest_drops(drops: list[_Drop], live: ndarray, limit: float) -> list[_Drop]:
    """Takes those that free the peak for the least cost a byte, until it is within `limit`."""

    def change(drop: _Drop, sign: int) -> None:
        for span in drop.freed:
            live[span] += sign * drop.saving

    def give_up(drop: _Drop) -> None:
        change(drop, 1)
        taken.remove(drop)

    def length(drop: _Drop) -> int:
        return sum(span.stop - span.start for span in drop.freed)

    drops = sorted(drops, key=length, reverse=True)
    taken: list[_Drop] = []
    while (excess := live.max() - limit) > 0:
        peak = int(live.argmax())
        done = {d.chain.lines[0] for d in taken if d.frees(peak)}
        helping = (d for d in drops if d.frees(peak) and d.chain.lines[0] not in done)
        best = min(helping, key=lambda d: d.cost / min(d.saving, excess), default=None)
        if best is None:
            break
        drops = [d for d in drops if d is not best]
        for replaced in [d for d in taken if _overlap(best, d)]:
            give_up(replaced)
        change(best, -1)
        taken.append(best)
    bound = max(limit, live.max())
    # A later drop may have made an earlier one needless.
    for drop in sorted(taken, key=lambda d: -d.cost):
        if all(live[span].max() + drop.saving <= bound for span in drop.freed):
            give_up(drop)
    return taken


def _overlap(one: _Drop, other: _Drop) -> bool:
    """Whether the two would free the same bytes."""
    return one.chain.lines[0] is other.chain.lines[0] and any(
        a.start < b.stop and b.start < a.stop for a in one.freed for b in other.freed
    )


class Regatherer:
    """Edits outlines."""

    def __init__(self, outlines: Outlines) -> None:
        self.cost = 0
        """Of the gathers that it has added."""
        self.count = 0
        self._outlines = outlines
        self._edits: list[tuple[object, str, object]] = []
        """What the latest drops have changed: an object, its field, and the old value."""
        ops = (line.op for line in outlines.root.walk() if isinstance(line, OpLine | PlainLine))
        self._needs_barriers = any(op.name.startswith("stablehlo.") for op in ops)

    def drop_copies(self, measurement: Measurement, limit: float) -> bool:
        """Returns whether that lowers the peak. It can open more drops, as in inner loops."""
        drops = [drop for drop in _Drops(self._outlines, measurement).all() if drop.freed]
        if not drops:
            return False
        import numpy as np

        live = np.array([level.held for level in measurement.levels], float)
        peak = live.max()
        taken = _cheapest_drops(drops, live, limit)
        if live.max() >= peak:
            return False
        self._edits.clear()
        # From the last backwards, so that each leaves the readers of later ones alone.
        for drop in sorted(taken, key=lambda drop: -drop.freed[0].start):
            self._set(self, "cost", self.cost + drop.cost)
            for block, users in drop.remakings:
                self._remake(drop.copy, drop.chain, block, users)
        return True

    def undo(self) -> None:
        """Takes the latest drops back."""
        for owner, name, old in reversed(self._edits):
            setattr(owner, name, old)

    def _set(self, owner: object, name: str, new: object) -> None:
        self._edits.append((owner, name, getattr(owner, name)))
        setattr(owner, name, new)

    def _replace_input(self, line: Line, old: Operand, new: Operand) -> None:
        self._set(line, "inputs", [new if own is old else own for own in line.inputs])

    def _remake(self, copy: Copy, chain: _Chain, block: Outline, users: Sequence[Line]) -> None:
        first = users[0]
        time = max(first.time - 1, 0)
        lines: list[Line] = []
        old = new = chain.root
        if self._needs_barriers:
            lines.append(self._barrier(chain.root, first, copy, time))
            new = lines[0].results[0]
        for line in chain.lines:
            inputs = [new if operand is old else operand for operand in line.inputs]
            old = line.results[0]
            assert type(old) is Copy
            new = replace(old)
            lines.append(replace(line, inputs=inputs, results=[new], time=time))
            if type(repeated := lines[-1]) is ReshardLine:
                repeated.regathered = self.count
        self._set(self, "count", self.count + 1)
        position = block.lines.index(first)
        self._set(block, "lines", [*block.lines[:position], *lines, *block.lines[position:]])
        for user in users:
            for line in lines_in(user):
                if copy in line.inputs:
                    self._replace_input(line, copy, new)

    def _barrier(self, root: Copy, user: Line, wanted: Copy, time: int) -> BarrierLine:
        """XLA would merge the gathers, or run this one early, unless it waits for another input."""
        others = [own for own in _data(user) if own is not wanted][:1]
        inputs: list[Copy] = [root, *others]
        results = [replace(own) for own in inputs]
        if others:
            self._replace_input(user, others[0], results[1])
        return BarrierLine([*inputs], results, time, user)
