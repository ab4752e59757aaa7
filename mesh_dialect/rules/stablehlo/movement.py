"""Ops that only move elements about."""

from collections.abc import Sequence
from functools import partial

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.ir.types import is_dynamic, shape_of
from mesh_dialect.rules import common, slicing
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import index_list
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import ALL_KINDS, MOVES_DATA, Linear, Rule, plain
from mesh_dialect.rules.stablehlo.common import clamped_index
from mesh_dialect.sharding.mesh import Shape


@register_rule("stablehlo.broadcast_in_dim", "stablehlo.broadcast")
def broadcast(op: Operation) -> Rule | None:
    """Splits on any dimension of the result."""
    old, new = shape_of(op.operands[0]), shape_of(op.results[0])
    added = len(new) - len(old)
    if op.name == "stablehlo.broadcast" and None in new[:added]:
        return None
    places = ints(op, "broadcast_dimensions", tuple(range(added, len(new))))
    sizes = dict(zip(places, old, strict=True))
    # Such a `?` may be 1 and spread, or be the result's size.
    undecided = [d for d, size in sizes.items() if size is None and new[d] is not None]
    operand = plain(None if size == 1 != new[d] else d for d, size in sizes.items())

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if op.name == "stablehlo.broadcast_in_dim":
            return local.clone()
        return local.clone(broadcast_sizes=index_list([n or 0 for n in local.result_shape[:added]]))

    result = plain(range(len(new)))
    return Rule(
        (operand,),
        (result,),
        whole=frozenset(undecided),
        linear=MOVES_DATA,
        static_hook=True,
        localize=localize,
        repeats=0,
    )


@register_rule("stablehlo.reshape")
def reshape(op: Operation) -> Rule:
    """A split survives where it can, on parts of an axis or behind an unsplit factor."""
    return common.reshape(op)


@register_rule("stablehlo.transpose")
def transpose(op: Operation) -> Rule:
    """Keeps any sharding."""
    return common.transpose(ints(op, "permutation"))


@register_rule("stablehlo.reverse")
def reverse(op: Operation) -> Rule:
    """Splits on any dimension; along a reversed one, evenly and with one permute."""
    return slicing.reverse_rule(op, ints(op, "dimensions"))


@register_rule("stablehlo.sort", "chlo.top_k")
def sort(op: Operation) -> Rule:
    """Splits every dimension but the sorted one, so rows are sorted where they lie."""
    rank = len(shape_of(op.operands[0]))
    return common.along_whole(op, [integer(op, "dimension", -1) % rank])


@register_rule("stablehlo.fft", "stablehlo.cholesky", "stablehlo.triangular_solve")
def batched(op: Operation) -> Rule:
    """Splits the batch dimensions."""
    rank, own = len(shape_of(op.operands[0])), len(ints(op, "fft_length", (0, 0)))
    return common.along_whole(op, range(rank - own, rank))


@register_rule("stablehlo.concatenate")
def concatenate(op: Operation) -> Rule:
    """Splits on any dimension; along the joined one, neighbours exchange edges."""
    return slicing.concat_rule(op, integer(op, "dimension"))


@register_rule("stablehlo.slice")
def slice_(op: Operation) -> Rule:
    """Along a split dimension, a small slice gives a partial sum and a large one shifts."""
    names = ("start_indices", "limit_indices", "strides")
    starts, limits, strides = (ints(op, name) for name in names)

    def rebuild(local: LocalOp, changed: dict[int, slicing.Range]) -> Sequence[SSAValue]:
        lists = [list(starts), list(limits), list(strides)]
        for d, (start, size, stride) in changed.items():
            limit = (start or 0) + max(((size or 0) - 1) * (stride or 1) + 1, 0)
            lists[0][d], lists[1][d], lists[2][d] = start or 0, limit, stride or 1
        return local.clone(**dict(zip(names, map(index_list, lists), strict=True)))

    ranges = list(map(slicing.Range, starts, shape_of(op.results[0]), strides))
    return slicing.slice_rule(op, ranges, rebuild)


def _start_of(op: Operation, sizes: Shape) -> slicing.StartOf:
    shape = shape_of(op.operands[0])

    def start_of(local: LocalOp, d: int) -> Index:
        largest = (shape[d] or 0) - (sizes[d] or 0)
        return clamped_index(local.build, local.operands[d - len(shape)], largest)

    return start_of


@register_rule("stablehlo.dynamic_slice")
def dynamic_slice(op: Operation) -> Rule:
    """Along a split dimension, the devices that hold the rows give a partial sum."""
    sizes = ints(op, "slice_sizes")

    def rebuild(local: LocalOp, changed: dict[int, slicing.Range]) -> Sequence[SSAValue]:
        # Along a changed dimension the slice takes everything, so its start is clamped to 0.
        own = [changed[d].size or 0 if d in changed else size for d, size in enumerate(sizes)]
        return local.clone(slice_sizes=index_list(own))

    ranges = [slicing.Range(None, size) for size in shape_of(op.results[0])]
    return slicing.slice_rule(op, ranges, rebuild, _start_of(op, sizes))


@register_rule("stablehlo.dynamic_update_slice")
def dynamic_update_slice(op: Operation) -> Rule | None:
    """Each device writes what falls into its tile."""
    if is_dynamic(op.operands):
        return None
    return slicing.update_rule(op, 1, 0, _start_of(op, shape_of(op.operands[1])))


@register_rule("stablehlo.pad")
def pad(op: Operation) -> Rule:
    """Splits where there is no interior padding; along a padded dimension, edges are exchanged."""
    names = ("edge_padding_low", "edge_padding_high")
    rebuild = partial(slicing.without_margins, names=names)
    sides = zip(
        shape_of(op.operands[0]), ints(op, names[0]), ints(op, "interior_padding"), strict=True
    )
    lows = [None if interior or size is None else low for size, low, interior in sides]
    linear = (Linear(ALL_KINDS, (0, 1)),)
    return slicing.pad_rule(
        op, lows, lambda local: local.build.element(local.operands[1]), rebuild, linear
    )
