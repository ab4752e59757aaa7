"""Movements, and the pointwise ops between them, planned as one op.

A chain is worked out backwards from the rows that a device has of its result. Composing the
movements says which rows of each input those read, so that nothing in between needs tiles of its
own: `u[2:] + u[:-2]`, written to `u[1:-1]`, costs one row from each neighbour of `u`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineMap

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.base import FromOperand, plain
from mesh_dialect.descriptions.movement import Broadcast, Gather, Range, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.rules.halo import Along, Halo, overlay
from mesh_dialect.rules.layers import Layers
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.registry import Constants, rule_for
from mesh_dialect.rules.rows import Frame, Run
from mesh_dialect.rules.rule import ALL_KINDS, Linear, Rule
from mesh_dialect.sharding.mesh import Shape

MOST_EQUAL_PIECES = 4
"""Beyond this a piece is small, and cheaper to send whole than to lay out piece by piece."""
_MOST_READS = 512

_Runs = tuple[Run, ...]
"""One for each frame."""


class TooManyReads(Exception):
    """Concatenations of concatenations can multiply them without end."""


@dataclass
class Chain:
    inputs: Sequence[SSAValue]
    """The value at each operand of the chain's rule."""
    constants: Constants
    ops: Mapping[Operation, Layers] = field(default_factory=dict)
    """In program order."""

    def __post_init__(self) -> None:
        self.moved = {d for op, layers in self.ops.items() for d in layers.moved(op)}

    def layers(self, value: SSAValue) -> Layers | None:
        return self.ops.get(value.op) if isinstance(value, OpResult) else None

    def local_op(
        self, local: LocalOp, op: Operation, values: Mapping[int, SSAValue], shape: Shape
    ) -> LocalOp:
        """`op` with a result of `shape`, on `values` and else on the chain's inputs."""
        operands = [
            values.get(i) or local.operands[self.inputs.index(value)]
            for i, value in enumerate(op.operands)
        ]
        types = [with_shape(op.results[0].type, shape)]
        return replace(local, op=op, operands=operands, result_types=types)

    def resized(self, local: LocalOp, tile: Mapping[int, int | None]) -> SSAValue:
        """The last result, from the ops as they are, with a `tile` only where nothing moves."""
        values: dict[SSAValue, SSAValue] = {}
        for op in self.ops:
            shape = tuple(tile.get(d, size) for d, size in enumerate(shape_of(op.results[0])))
            known = {i: values[value] for i, value in enumerate(op.operands) if value in values}
            values[op.results[0]] = self.copy_op(self.local_op(local, op, known, shape), tile)
        return next(reversed(values.values()))

    def copy_op(self, local: LocalOp, tile: Mapping[int, int | None]) -> SSAValue:
        op, description = local.op, describe(local.op)
        changed = {d: n or 0 for d, n in tile.items() if n != shape_of(op.results[0])[d]}
        if changed and isinstance(description, Slice | Update):
            ranges = enumerate(description.ranges)
            own = tuple(Range(0, changed[d]) if d in changed else rows for d, rows in ranges)
            return local.encoded(replace(description, ranges=own))[0]
        if changed and isinstance(description, Gather):
            sizes = tuple(changed.get(d, size) for d, size in enumerate(description.sizes))
            return local.encoded(replace(description, sizes=sizes))[0]
        if changed and isinstance(description, Broadcast):
            return local.encoded(description)[0]
        if changed and not op.operands and (rule := rule_for(op, self.constants)) and rule.localize:
            return rule.localize(replace(local, rule=rule))[0]
        return local.clone()[0]


class Reading:
    """How each device gets the rows that `frames` give it of one value of a chain."""

    def __init__(
        self,
        chain: Chain,
        value: SSAValue,
        frames: Mapping[int, Frame],
        margins: Mapping[int, int] = {},
    ) -> None:
        """Along some dimensions, the frames count `margins` rows ahead of the value's first."""
        self.chain, self.value, self.frames = chain, value, frames
        self._reads: dict[int, list[_Runs]] = {}
        self._parts: dict[tuple[SSAValue, _Runs], dict[int, _Runs]] = {}
        self._all = tuple(Run.of(shape_of(value)[d] or 0, margins.get(d, 0)) for d in frames)
        self._trace(value, self._all)
        self.halos = tuple(
            Halo(port, self._along(chain.inputs[port]), tuple(reads))
            for port, reads in self._reads.items()
        )

    def is_small(self, source: SSAValue, d: int) -> bool:
        """Whether every device is to have all of `source` along that dimension."""
        size, whole = shape_of(source)[d] or 0, shape_of(self.value)[d] or 0
        if d not in self.frames or size * MOST_EQUAL_PIECES > whole:
            return False
        reads, i = self._reads.get(self.chain.inputs.index(source), ()), list(self.frames).index(d)
        return all(runs[i].rows.step == 1 for runs in reads)  # Rows that are spread out are not.

    def _along(self, source: SSAValue) -> tuple[Along, ...]:
        return tuple(
            Along(d, shape_of(source)[d] or 0, frame, self.is_small(source, d))
            for d, frame in self.frames.items()
        )

    def _trace(self, value: SSAValue, runs: _Runs) -> None:
        if (value, runs) in self._parts:
            return
        if len(self._parts) > _MOST_READS:
            raise TooManyReads
        parts = self._parts[value, runs] = {}
        if (layers := self.chain.layers(value)) is None:
            self._reads.setdefault(self.chain.inputs.index(value), []).append(runs)
            return
        assert isinstance(value, OpResult)
        for operand, own in layers.layers:
            inner = tuple(run.through(own[d]) for d, run in zip(self.frames, runs, strict=True))
            if all(run.rows for run in inner):
                parts[operand] = inner
                self._trace(value.op.operands[operand], inner)

    def emit(self, local: LocalOp) -> SSAValue:
        known = {
            (self.chain.inputs[halo.operand], runs): rows
            for halo in self.halos
            for runs, rows in zip(halo.reads, halo.fetch(local), strict=True)
        }
        shape = shape_of(next(iter(known.values())))

        def compute(value: SSAValue, runs: _Runs) -> SSAValue:
            if (value, runs) not in known:
                layers, parts = self.chain.layers(value), self._parts[value, runs]
                assert layers and isinstance(value, OpResult)
                values = {i: compute(value.op.operands[i], own) for i, own in parts.items()}
                unread = {operand: value for operand, _ in layers.layers}
                inner = self.chain.local_op(local, value.op, unread | values, shape)
                known[value, runs] = (
                    self._apply(inner) if layers.is_pointwise else self._stack(inner, layers, parts)
                )
            return known[value, runs]

        return compute(self.value, self._all)

    def _apply(self, local: LocalOp) -> SSAValue:
        loops = describe(local.op)
        if not isinstance(loops, LoopNest) or not self.chain.ops[local.op].moved(local.op):
            return self.chain.copy_op(local, dict(enumerate(local.result_shape)))
        # The offsets in its maps have gone into the halo.
        identity = AffineMap.identity(len(local.result_shape))
        maps = [identity if map_.results else map_ for map_ in loops.nest.maps]
        body, values = Block(arg_types=loops.nest.body.arg_types), dict(local.captured)
        values.update(zip(loops.nest.body.args, body.args, strict=True))
        body.add_ops([op.clone(values) for op in loops.nest.body.ops])
        *inputs, output = local.operands
        return local.build.generic(inputs, [output], maps, loops.nest.iterators, body).results[0]

    def _stack(self, local: LocalOp, layers: Layers, parts: Mapping[int, _Runs]) -> SSAValue:
        result = None if layers.fill is None else local.fill(layers.fill)
        for operand, runs in parts.items():
            value = local.operands[operand]
            if result is not None:
                if layers.combiner is not None:
                    value = local.build.elementwise(layers.combiner, result, value)
                frames = zip(self.frames.items(), runs, strict=True)
                value = overlay(local, value, {d: (f, run.rows) for (d, f), run in frames}, result)
            result = value
        assert result is not None
        return result if parts else local.build.full([n or 0 for n in local.result_shape], result)


def chain_rule(chain: Chain, accepts: Callable[[Reading], bool] = lambda _: True) -> Rule | None:
    """Splits on any dimension. Along those that move, each input has one halo for all its reads."""
    result = list(chain.ops)[-1].results[0]
    shape = static_shape(result)
    reading = Reading(chain, result, {d: Frame(d, shape[d]) for d in sorted(chain.moved)})
    if not accepts(reading):
        return None
    data = {op.operands[i] for op, layers in chain.ops.items() for i, _ in layers.layers}
    operands = tuple(
        plain(
            d if value in data and not reading.is_small(value, d) else None
            for d in range(len(shape_of(value)))
        )
        for value in chain.inputs
    )

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if any(local.shares[d] for d in chain.moved):
            return [reading.emit(local)]
        tile = {d: size for d, size in enumerate(local.result_shape) if d not in chain.moved}
        return [chain.resized(local, tile)]

    linear = _linearity(chain, data)
    is_copy = (
        len(chain.inputs) == 1 and linear and element_of(chain.inputs[0]) == element_of(result)
    )
    return Rule(
        operands,
        (plain(range(len(shape))),),
        linear=linear,
        in_blocks=frozenset(chain.moved),
        exchanges=reading.halos,
        static_hook=True,
        localize=localize,
        repeats=0 if is_copy else None,
    )


def _linearity(chain: Chain, data: set[SSAValue]) -> tuple[Linear, ...]:
    """What only copies its inputs passes any partial values."""
    copied = set(data)
    for op, layers in chain.ops.items():
        if isinstance(layers.fill, FromOperand):
            copied.add(op.operands[layers.fill.operand])
        elif layers.is_pointwise or layers.combiner is not None or layers.fill is not None:
            return ()
    return (Linear(ALL_KINDS, tuple(i for i, value in enumerate(chain.inputs) if value in copied)),)


def lone_rule(op: Operation, layers: Layers | None, constants: Constants) -> Rule | None:
    """For an op whose last layer is large or spaced, and so is no plain piece to write."""
    if layers is None or (len(set(op.operands)) < len(op.operands) and not layers.is_pointwise):
        return None
    shape, runs = static_shape(op.results[0]), layers.layers[-1].runs
    if not any(2 * len(runs[d].rows) > shape[d] or runs[d].rows.step > 1 for d in layers.moved(op)):
        return None
    return chain_rule(Chain(op.operands, constants, {op: layers}))
