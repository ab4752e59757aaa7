"""A roll is written as a tensor's tail joined to its head. Split apart, its ops send rows twice.

So while a module is partitioned, each roll's three ops lie in one op that has a rule of its own.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import NoTerminator, Pure

from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.ir.types import is_dynamic, shape_of
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import MOVES_DATA, Rolled, Rule, plain

_JOINED_DIMENSION = {"stablehlo.concatenate": "dimension", "tensor.concat": "dim"}
_STARTS_AND_STRIDES = {
    "stablehlo.slice": ("start_indices", "strides"),
    "tensor.extract_slice": ("static_offsets", "static_strides"),
}


@irdl_op_definition
class _RollOp(IRDLOperation):
    name = "_mesh.roll"

    source = operand_def()
    result = result_def()
    dimension = prop_def(IntegerAttr)
    start = prop_def(IntegerAttr)
    """The row that becomes the first."""
    written = region_def("single_block")
    traits = traits_def(NoTerminator(), Pure())


def _plain_slice(piece: SSAValue, like: SSAValue) -> Operation | None:
    """The op that cuts `piece`, for this use alone, from consecutive rows of such a tensor."""
    op = piece.owner
    if not isinstance(op, Operation) or op.name not in _STARTS_AND_STRIDES:
        return None
    is_static = len(op.operands) == 1 and not is_dynamic([piece, like])
    is_dense = set(ints(op, _STARTS_AND_STRIDES[op.name][1])) == {1}
    fits = is_static and is_dense and op.operands[0].type == like.type
    return op if fits and piece.has_one_use() else None


def _wrap(join: Operation, devices: int) -> SSAValue | None:
    result, d = join.results[0], integer(join, _JOINED_DIMENSION[join.name])
    tail, head = (_plain_slice(piece, result) for piece in join.operands)
    if not (tail and head) or 0 in (shape := static_shape(result)) or shape[d] % devices:
        return None
    source, start = head.operands[0], static_shape(head.results[0])[d]
    starts = [ints(op, _STARTS_AND_STRIDES[op.name][0])[d] for op in (tail, head)]
    if tail.operands[0] is not source or starts != [start, 0] or join.parent is None:
        return None
    block = Block(arg_types=[source.type])
    roll = _RollOp.create(
        operands=[source],
        result_types=[result.type],
        properties={"dimension": IntegerAttr(d, i64), "start": IntegerAttr(start, i64)},
        regions=[Region(block)],
    )
    roll.location, roll.result.name_hint = join.location, result.name_hint
    join.parent.insert_op_before(roll, join)
    result.replace_all_uses_with(roll.result)
    for op in (tail, head, join):
        op.detach()
        block.add_op(op)
    tail.operands = head.operands = block.args
    return roll.result


def wrap_rolls(root: Operation, devices: int) -> dict[SSAValue, SSAValue]:
    """Only those whose rows are a multiple of `devices`: a ring of tiles cannot hold padding.

    Returns the result of each new op, with the value that it stands for.
    """
    joins = [op for op in root.walk() if op.name in _JOINED_DIMENSION and len(op.operands) == 2]
    return {rolled: op.results[0] for op in joins if (rolled := _wrap(op, devices))}


def unwrap_rolls(root: Operation) -> None:
    for roll in [op for op in root.walk() if isinstance(op, _RollOp)]:
        assert roll.parent is not None
        roll.written.block.args[0].replace_all_uses_with(roll.source)
        ops = list(roll.written.block.ops)
        for op in ops:
            op.detach()
            roll.parent.insert_op_before(op, roll)
        roll.result.replace_all_uses_with(ops[-1].results[0])
        roll.parent.erase_op(roll)


@register_rule(_RollOp.name)
def _roll(op: Operation) -> Rule | None:
    if not isinstance(op, _RollOp):
        return None
    d, own = op.dimension.value.data, plain(range(len(shape_of(op.source))))
    rolled = Rolled(0, d, op.start.value.data)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, (value,), axes = local.build, local.operands, local.shares[d]
        pieces = []
        for hop, rows in rolled.pieces(shape_of(value)[d] or 0, build.mesh.group_size(axes) or 1):
            piece = build.slice(value, {d: (rows.start, len(rows))})
            pieces.append(build.rotate(piece, axes, hop) if hop else piece)
        return [build.concat(pieces, d)]

    return Rule(
        (own,),
        (own,),
        linear=MOVES_DATA,
        in_blocks=frozenset([d]),
        even=frozenset([d]),
        exchanges=(rolled,),
        static_hook=True,
        localize=localize,
        repeats=0,
    )
