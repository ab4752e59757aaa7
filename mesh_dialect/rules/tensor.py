"""The ops of the tensor dialect that fit no description."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.rules import slicing
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.scalars import lookup_kind
from mesh_dialect.rules.local.tensors import dynamic_part
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import MOVES_DATA, UNKNOWN_SIZE, Rule, Statistic


@rule_of("tensor.empty", "tensor.splat")
def fill(op: Operation) -> Rule:
    """Each device makes its own tile."""
    shape, fixed = shape_of(op.results[0]), int(op.name == "tensor.splat")

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        sizes = local.result_sizes(mixed(shape, local.operands[fixed:]))
        local.operands[fixed:] = dynamic_part(sizes)
        return local.clone()

    number = constant_number(op.operands[0]) if fixed else None
    return Rule((), (plain(range(len(shape))),), localize=localize, splat=number)


@rule_of("tensor.cast")
def cast(op: Operation) -> Rule | None:
    """Keeps any sharding that divides what is dynamic."""
    if not is_tensor(op.operands[0]) or not is_tensor(op.results[0]):
        return None
    dimensions = plain(range(len(shape_of(op.results[0]))))
    return Rule((dimensions,), (dimensions,), linear=MOVES_DATA, repeats=0)


@rule_of("tensor.dim")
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


@rule_of("tensor.insert")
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
    ).bare_because(UNKNOWN_SIZE, 1)


@rule_of("tensor.extract")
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
        value = build.all_reduce(value, local.axes_of(split), lookup_kind(element))
        return [build.element(value, [0] * len(shape))]

    rule = Rule(
        (plain(d if d in factors else None for d in range(len(shape))),),
        ((),),
        reduced=frozenset(factors),
        in_blocks=frozenset(factors),
        exchanges=(Statistic("all_reduce", factors, 0, byte_size(element)),),
        static_hook=True,
        localize=localize,
    )
    for d in factors:
        if constant_number(index := op.operands[1 + d]) is None:
            rule = slicing.with_gap_in_loop(rule, d, index, is_tile=False)
    return rule.bare_because(UNKNOWN_SIZE, 0)
