"""Chooses sizes for the `?` dimensions of random inputs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.descriptions.arithmetic import Contraction
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, indexing_maps
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.runnable import Program

Dimension = tuple[SSAValue, int]

_SAME_SHAPE = (
    "mesh.reshard",
    "mesh.shard",
    "sdy.sharding_constraint",
    "tensor.cast",
    "linalg.softmax",
)


def _alike(*values: SSAValue) -> Iterator[tuple[SSAValue, Sequence[Hashable]]]:
    """Dimensions pair up from the last, and one of size 1 may be broadcast."""
    for value in values:
        sizes = enumerate(shape_of(value), -len(shape_of(value)))
        yield value, [None if size == 1 else (values[0], d) for d, size in sizes]


def _labelled_dimensions(op: Operation) -> Iterator[tuple[SSAValue, Sequence[Hashable]]]:
    """Values with a label or None for each dimension. Equal labels demand equal sizes."""
    if name_of(op) in STRUCTURED_OPS:
        for operand, indexing in zip(op.operands, indexing_maps(op), strict=True):
            yield operand, [e if isinstance(e, AffineDimExpr) else None for e in indexing.results]
        for pair in zip(reversed(op.results), reversed(op.operands), strict=False):
            yield from _alike(*pair)
    elif callee := callee_of(op):
        for pair in zip(op.operands, callee.args, strict=True):
            yield from _alike(*pair)
    elif isinstance(described := describe(op), Contraction):
        pairs = zip(
            (op.results[0], *op.operands), (described.result, *described.operands[:2]), strict=False
        )
        yield from ((value, [f or None for f in factors]) for value, factors in pairs)
    elif isinstance(described, Elementwise) or op.name in _SAME_SHAPE:
        yield from _alike(*op.operands, *op.results)


def argument_shapes(program: Program, devices: int) -> list[tuple[int, ...]]:
    """A `?` takes the static size that it must equal, or else a small multiple of `devices`."""
    shapes = [program.argument_shape(number) for number in range(len(program.arguments))]
    default = devices * (3 if devices <= 4 else 2 if devices <= 16 else 1)
    implied: dict[Dimension, int] = {}
    # The dimensions of a partitioned function are local, and say nothing of the global ones.
    if any(None in shape for shape in shapes) and not program.interface:
        implied = _implied_sizes(program)
    skipped = int(program.per_device)
    return [
        tuple(
            implied.get((argument, d - skipped), default) if size is None else size
            for d, size in enumerate(shape)
        )
        for argument, shape in zip(program.arguments, shapes, strict=True)
    ]


def _implied_sizes(program: Program) -> dict[Dimension, int]:
    peers: dict[Dimension, list[list[Dimension]]] = defaultdict(list)
    for op in program.ops:
        equal: dict[Hashable, list[Dimension]] = defaultdict(list)
        for value, labels in _labelled_dimensions(op):
            for d, label in enumerate(labels):
                if label is not None:
                    equal[label].append((value, d))
                    peers[value, d].append(equal[label])
    sizes = {(v, d): size for v, d in peers if (size := shape_of(v)[d]) is not None}
    pending = list(sizes)
    while pending:
        known = pending.pop()
        for peer in chain.from_iterable(peers[known]):
            if peer not in sizes:
                sizes[peer] = sizes[known]
                pending.append(peer)
    return sizes
