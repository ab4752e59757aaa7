"""Boxes of grid points, and which of them each temp must hold."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from xdsl.dialects import stencil
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from mesh_dialect.ir.shard_op import ShardingOp

Domain = tuple[range, ...]
"""The points along each dimension, in the grid's own coordinates, which may be negative."""

_USUAL_BOUNDARY = 4


def domain_of(bounds: Attribute | None) -> Domain | None:
    """None for bounds that are `?`."""
    if isinstance(bounds, stencil.StencilType):
        bounds = bounds.bounds
    if not isinstance(bounds, stencil.StencilBoundsAttr):
        return None
    return tuple(map(range, bounds.lb, bounds.ub))


def text_of(domain: Domain) -> str:
    return "x".join(f"[{rows.start},{rows.stop}]" for rows in domain)


def union(first: Domain | None, second: Domain) -> Domain:
    pairs = zip(first or second, second, strict=True)
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)


def contains(outer: Domain, inner: Domain) -> bool:
    return len(outer) == len(inner) and union(outer, inner) == outer


def unlike_dimensions(first: Domain, second: Domain) -> list[int]:
    """Those along which the bounds are further apart than a boundary is wide."""
    unlike = []
    for d, (one, other) in enumerate(zip(first, second, strict=False)):
        distance = max(abs(one.start - other.start), abs(one.stop - other.stop))
        if distance > max(_USUAL_BOUNDARY, min(len(one), len(other)) // 8):
            unlike.append(d)
    return unlike


def is_temp(value: SSAValue) -> bool:
    return isinstance(value.type, stencil.TempType)


class Read(NamedTuple):
    """What an apply reads of one operand for each of its points."""

    operand: int
    dimensions: tuple[int, ...]
    """The apply's dimension for each of the operand's."""
    offset: tuple[int, ...]

    def domain(self, points: Domain) -> Domain:
        if not all(0 <= d < len(points) for d in self.dimensions):
            raise ValueError(f"its accesses have more dimensions than its range {text_of(points)}")
        pairs = zip(self.dimensions, self.offset, strict=True)
        return tuple(range(points[d].start + by, points[d].stop + by) for d, by in pairs)


def reads_of(op: Operation) -> list[Read]:
    """A `dyn_access` may make any of several."""
    if not isinstance(op, stencil.AccessOp | stencil.DynAccessOp):
        return []
    holder = op.temp.block.parent_op() if isinstance(op.temp, BlockArgument) else None
    if not isinstance(op.temp, BlockArgument) or not isinstance(holder, stencil.ApplyOp):
        raise ValueError(f"a {op.name} must read an argument of its apply")
    if isinstance(op, stencil.AccessOp):
        dimensions = op.offset_mapping or range(len(op.offset))
        return [Read(op.temp.index, tuple(dimensions), tuple(op.offset))]
    reaches = [range(low, high + 1) for low, high in zip(op.lb, op.ub, strict=True)]
    if not all(reaches) or len(reaches) != len(op.offset):
        raise ValueError("the bounds of a stencil.dyn_access must fit its indices")
    dimensions = tuple(range(len(reaches)))
    return [Read(op.temp.index, dimensions, offset) for offset in product(*reaches)]


def parts_of(
    op: stencil.CombineOp, result: int, points: Domain
) -> Iterator[tuple[SSAValue, Domain]]:
    """The operands that give those points of a result, each with its own."""
    d = op.dim.value.data
    border = op.index.value.data
    counts = len(op.lower), len(op.lowerext), len(op.upperext)
    if not 0 <= d < len(points) or len(op.upper) != counts[0] or len(op.results) != sum(counts):
        raise ValueError("its dimension and its results must fit its operands")
    lower = [*op.lower, *op.lowerext, *[None] * counts[2]][result]
    upper = [*op.upper, *[None] * counts[1], *op.upperext][result]
    below = range(points[d].start, min(points[d].stop, border))
    above = range(max(points[d].start, border), points[d].stop)
    for operand, rows in ((lower, below), (upper, above)):
        if operand is not None and rows:
            yield operand, (*points[:d], rows, *points[d + 1 :])


def declared_domain(value: SSAValue) -> Domain:
    domain = domain_of(value.type)
    if domain is None:
        raise ValueError(f"it needs the bounds of its {value.type}")
    return domain


def passes_temp_on(op: Operation) -> bool:
    """Whether its result is its operand."""
    return isinstance(op, ShardingOp | stencil.BufferOp) and is_temp(op.results[0])


def needs_of(op: Operation, needed: dict[SSAValue, Domain]) -> Iterator[tuple[SSAValue, Domain]]:
    """The points of its operands that `op` reads, if `needed` has those of its results."""
    wanted = {i: needed[result] for i, result in enumerate(op.results) if result in needed}
    if isinstance(op, stencil.ApplyOp):
        domains: Sequence[Domain | None] = [domain_of(op.bounds)] if op.dest else [*wanted.values()]
        for read in (read for inner in op.walk() for read in reads_of(inner)):
            yield from ((op.args[read.operand], read.domain(own)) for own in domains if own)
    elif isinstance(op, stencil.CombineOp):
        for result, points in wanted.items():
            yield from parts_of(op, result, points)
    elif isinstance(op, stencil.StoreOp):
        yield op.temp, domain_of(op.bounds) or ()
    elif op.results and passes_temp_on(op):
        yield from ((op.operands[0], points) for points in wanted.values())
    else:
        yield from ((value, declared_domain(value)) for value in op.operands if is_temp(value))
