"""A roll by an amount that is known only at run time."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import FromOperand, plain
from mesh_dialect.descriptions.movement import Concat, Slice
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.types import shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.rule import MOVES_DATA, Rule, Send, Split


def _distances(devices: int) -> list[int]:
    return [1 << bit for bit in range((devices - 1).bit_length())]


class _BarrelShift(NamedTuple):
    """A shift for each bit of the distance in tiles, and one for the rest."""

    dimension: int

    def __str__(self) -> str:
        return f"a barrel shift along {chr(ord('a') + self.dimension)}"

    def sends(self, split: Split) -> Iterable[Send]:
        axes = split.axes_of([self.dimension])
        shift = Send("shift", prod(split.tile(0)) * split.element_bytes(0), axes)
        return [shift] * (len(_distances(split.parts(axes))) + 1)


def rolled_dimension(op: Operation) -> int | None:
    """JAX joins the tensor to itself, and `op` cuts its length from that."""
    cut, join = describe(op), op.operands[0].owner if op.operands else None
    if not isinstance(cut, Slice) or not cut.clamps or not isinstance(join, Operation):
        return None
    if not isinstance(joined := describe(join), Concat) or len(join.operands) != 2:
        return None
    source, d = join.operands[0], joined.dimension
    is_roll = join.operands[1] is source and source.type == op.results[0].type
    return d if is_roll and all(shape_of(source)) and join.results[0].has_one_use() else None


def roll_rule(op: Operation, d: int, inputs: Sequence[SSAValue]) -> Rule:
    """`inputs` are the tensor, and then the starts of `op`."""
    cut, shape = describe(op), static_shape(op.results[0])
    first = cut.ranges[d].start if isinstance(cut, Slice) else None
    assert isinstance(first, FromOperand)
    start_port = FromOperand(inputs.index(op.operands[first.operand]))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes, value = local.build, local.shares[d], local.operands[0]
        start, tile = build.clamp(local.index(start_port), 0, shape[d]), static_shape(value)[d]
        ends = build.index(start), build.index(tile)
        tiles, rest = build.value(arith.DivUIOp(*ends)), build.value(arith.RemUIOp(*ends))
        tiles = build.value(arith.RemUIOp(tiles, build.index(local.parts(axes))))
        for distance in _distances(local.parts(axes)):
            bit = build.value(arith.AndIOp(tiles, build.index(distance)))
            moved = build.rotate(value, axes, -distance)
            value = build.select(build.compare("ne", bit, 0), moved, value)
        following = build.rotate(value, axes, -1) if axes else value
        return [build.slice(build.concat([value, following], d), {d: (rest, tile)})]

    own = plain(range(len(shape)))
    return Rule(
        (own,),
        (own,),
        linear=MOVES_DATA,
        in_blocks=frozenset([d]),
        even=frozenset([d]),
        exchanges=(_BarrelShift(d),),
        static_hook=True,
        localize=localize,
        repeats=0,
    )
