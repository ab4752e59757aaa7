"""The tensor dialect."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import constant_number, integer, ints
from mesh_dialect.dialects.slices import kept_dimensions, mixed, slice_lists, static_slice_lists
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import element_of, from_sentinels, is_tensor, shape_of
from mesh_dialect.rules import common, slicing
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import dynamic_part, index_list
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import MOVES_DATA, Rule, Statistic, plain


def _local_sizes(local: LocalOp, sizes: Sequence[Index]) -> list[Index]:
    """The result's tile, from its global `sizes`."""
    build = local.build
    return [
        build.divide_evenly(size, build.group_size(local.axes_of(factors)))
        if known is None
        else known
        for size, known, factors in zip(
            sizes, local.result_shape, local.rule.results[0], strict=True
        )
    ]


@register_rule("tensor.empty", "tensor.splat")
def fill(op: Operation) -> Rule:
    """Each device makes its own tile."""
    shape, fixed = shape_of(op.results[0]), int(op.name == "tensor.splat")

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        sizes = _local_sizes(local, mixed(shape, local.operands[fixed:]))
        local.operands[fixed:] = dynamic_part(sizes)
        return local.clone()

    number = constant_number(op.operands[0]) if fixed else None
    return Rule((), (plain(range(len(shape))),), localize=localize, splat=number)


@register_rule("tensor.cast")
def cast(op: Operation) -> Rule | None:
    """Keeps any sharding that divides what is dynamic."""
    if not is_tensor(op.operands[0]) or not is_tensor(op.results[0]):
        return None
    dimensions = plain(range(len(shape_of(op.results[0]))))
    return Rule((dimensions,), (dimensions,), linear=MOVES_DATA, repeats=0)


@register_rule("tensor.dim")
def dim(op: Operation) -> Rule | None:
    """Gives the global size, without communication."""
    if not is_tensor(op.operands[0]):
        return None
    shape = shape_of(op.operands[0])
    factors = range(len(shape))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, asked = local.build, constant_number(op.operands[1])

        def size(d: int) -> SSAValue:
            if (known := shape[d]) is not None:
                return build.index(known)
            parts = build.group_size(local.shares[d])
            return build.index(build.times(build.size(local.operands[0], d), parts))

        if isinstance(asked, int) and asked in factors:
            return [size(asked)]
        result = size(0)
        for d in factors[1:]:
            result = build.select(build.compare("eq", local.operands[1], d), size(d), result)
        return [result]

    reduced = frozenset(factors)
    return Rule((plain(factors),), ((),), reduced=reduced, linear=MOVES_DATA, localize=localize)


@register_rule("tensor.expand_shape", "tensor.collapse_shape")
def reshape(op: Operation) -> Rule:
    """A split survives where it can, on parts of an axis or behind an unsplit factor."""
    expands = op.name == "tensor.expand_shape"
    shape = shape_of(op.results[0] if expands else op.operands[0])
    groups = [[d.value.data for d in group] for group in op.properties["reassociation"]]  # pyright: ignore
    joined = tuple(tuple(d for d in group if shape[d] != 1 or len(group) == 1) for group in groups)
    apart = plain(d if any(d in group for group in joined) else None for d in range(len(shape)))
    if not expands:
        return Rule((apart,), (joined,), linear=MOVES_DATA, repeats=0)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        sizes = _local_sizes(local, mixed(ints(op, "static_output_shape"), local.operands[1:]))
        local.operands[1:] = dynamic_part(sizes)
        return local.clone(static_output_shape=index_list(sizes))

    return Rule((joined,), (apart,), linear=MOVES_DATA, localize=localize, repeats=0)


def _taken_whole(op: Operation) -> list[int]:
    """The dynamic dimensions of which a slice takes `tensor.dim` rows from 0 on."""
    source, found = unannotated(op.operands[0]), []
    for d, (offset, size, stride) in enumerate(zip(*slice_lists(op, op.operands[1:]), strict=True)):
        query = None if isinstance(size, int) or shape_of(source)[d] else size.owner
        if (
            isinstance(query, Operation)
            and query.name == "tensor.dim"
            and (offset, stride) == (0, 1)
        ):
            measured, asked = query.operands
            found += [d] * (unannotated(measured) is source and constant_number(asked) == d)
    return found


@register_rule("tensor.extract_slice")
def extract_slice(op: Operation) -> Rule:
    """Along a split dimension, a small slice gives a partial sum and a large one shifts."""
    static = static_slice_lists(op)
    kept = kept_dimensions(op, op.results[0])

    def rebuild(local: LocalOp, changed: dict[int, slicing.Range]) -> Sequence[SSAValue]:
        offsets, sizes, strides = slice_lists(op, local.operands[1:])
        for d, (start, size, stride) in changed.items():
            offsets[d], sizes[d], strides[d] = start or 0, size or 0, stride or 1
            if size is None:
                sizes[d] = local.build.size(local.operands[0], d)
        source, type_ = local.operands[0], local.result_types[0]
        return local.build.add(
            tensor.ExtractSliceOp(source, offsets, sizes, strides, type_)
        ).results

    def start_of(local: LocalOp, d: int) -> Index:
        return slice_lists(op, local.operands[1:])[0][d]

    ranges = [slicing.Range(*entries) for entries in zip(*static, strict=True)]
    return slicing.slice_rule(op, ranges, rebuild, start_of, kept, _taken_whole(op))


@register_rule("tensor.insert")
def insert(op: Operation) -> Rule:
    """The device that holds the element writes it."""
    shape = shape_of(op.results[0])
    dimensions = plain(d if size else None for d, size in enumerate(shape))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        element, tile, *indices = local.operands
        piece = local.build.full([1] * len(shape), element)
        return [slicing.write_rows(local, piece, tile, dict(enumerate(indices)))]

    factors = frozenset(range(len(shape)))
    sizes = tuple(enumerate(shape))
    return Rule(
        ((), dimensions),
        (dimensions,),
        sizes,
        in_blocks=factors,
        static_hook=True,
        localize=localize,
    )


@register_rule("tensor.insert_slice")
def insert_slice(op: Operation) -> Rule | None:
    """Each device writes what falls into its tile. Strides other than 1 run replicated."""
    sizes = from_sentinels(ints(op, "static_sizes"))
    if any(stride != 1 for stride in ints(op, "static_strides")):
        return None

    def start_of(local: LocalOp, d: int) -> Index:
        return slice_lists(op, local.operands[2:])[0][d]

    kept = kept_dimensions(op, op.operands[0])
    if len(kept) < len(sizes) and None in sizes:
        return None
    return slicing.update_rule(op, 0, 1, start_of, kept)


@register_rule("tensor.concat")
def concat(op: Operation) -> Rule:
    """Splits on any dimension; along the joined one, neighbours exchange edges."""
    return slicing.concat_rule(op, integer(op, "dim"))


@register_rule("tensor.pad")
def pad(op: Operation) -> Rule | None:
    """Splits on any dimension; along a padded one, neighbours exchange edges."""
    body = op.regions[0].block
    if any(argument.first_use for argument in body.args):
        return None
    if any(is_tensor(value) for inner in body.walk() for value in inner.operands):
        return None
    names = ("static_low", "static_high")

    def fill_of(local: LocalOp) -> SSAValue:
        values = dict(local.captured)
        *ops, terminator = body.ops
        for inner in ops:
            local.build.add(inner.clone(values))
        return values[terminator.operands[0]]

    shape = shape_of(op.operands[0])
    lows = [
        None if DYNAMIC_INDEX in (low, high) or (size is None and (low or high)) else low
        for size, low, high in zip(shape, *(ints(op, name) for name in names), strict=True)
    ]
    return slicing.pad_rule(op, lows, fill_of, partial(slicing.without_margins, names=names))


@register_rule("tensor.extract")
def extract(op: Operation) -> Rule:
    """The device that holds the element shares it."""
    shape, element = shape_of(op.operands[0]), element_of(op.operands[0])
    factors = tuple(d for d, size in enumerate(shape) if size)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, (value, *indices) = local.build, local.operands
        split = [d for d in factors if local.shares[d]]
        if not split:
            return local.clone()
        value = build.slice(value, {d: (i, 1) for d, i in enumerate(indices) if d not in split})
        for d in split:
            value = slicing.read_rows(local, value, d, indices[d], 1)
        value = build.all_reduce(value, local.axes_of(split), common.lookup_kind(element))
        return [build.element(value, [0] * len(shape))]

    return Rule(
        (plain(d if d in factors else None for d in range(len(shape))),),
        ((),),
        reduced=frozenset(factors),
        in_blocks=frozenset(factors),
        exchanges=(Statistic("all_reduce", factors, 0, byte_size(element)),),
        static_hook=True,
        localize=localize,
    )
