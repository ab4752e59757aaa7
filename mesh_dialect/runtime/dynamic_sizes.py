"""Chooses sizes for the `?` dimensions of random inputs."""

from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, indexing_maps
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.program import Program

Dimension = tuple[SSAValue, int]

_SAME_SHAPE = (
    "arith.",
    "math.",
    "mesh.shard",
    "tensor.cast",
    "linalg.softmax",
    "tosa.add",
    "tosa.sub",
    "tosa.mul",
)


def _equal_dimensions(op: Operation) -> Iterator[list[Dimension]]:
    """Sets of dimensions that `op` needs to have one size."""

    def alike(*values: SSAValue) -> Iterator[list[Dimension]]:
        rank = max((len(shape_of(value)) for value in values), default=0)
        for d in range(rank):
            shapes = ((value, shape_of(value)) for value in values)
            yield [(value, d) for value, shape in shapes if len(shape) == rank and shape[d] != 1]

    name = name_of(op)
    if name in STRUCTURED_OPS:
        loops: dict[int, list[Dimension]] = defaultdict(list)
        for operand, indexing in zip(op.operands, indexing_maps(op), strict=True):
            for d, expression in enumerate(indexing.results):
                if isinstance(expression, AffineDimExpr):
                    loops[expression.position].append((operand, d))
        yield from loops.values()
        for pair in zip(reversed(op.results), reversed(op.operands), strict=False):
            yield from alike(*pair)
    elif name == "tosa.matmul":
        a, b, c = op.operands[0], op.operands[1], op.results[0]
        yield from ([(a, 0), (b, 0), (c, 0)], [(a, 1), (c, 1)], [(a, 2), (b, 1)], [(b, 2), (c, 2)])
    elif callee := callee_of(op):
        for pair in zip(op.operands, callee.args, strict=True):
            yield from alike(*pair)
    elif name.startswith(_SAME_SHAPE):
        yield from alike(*op.operands, *op.results)


def argument_shapes(program: Program, devices: int) -> list[tuple[int, ...]]:
    """A `?` takes the static size that it must equal, or else one multiple of `devices`."""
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
    peers: dict[Dimension, list[Dimension]] = defaultdict(list)
    for op in program.ops:
        for dimensions in _equal_dimensions(op):
            for dimension in dimensions:
                peers[dimension] += dimensions
    sizes = {(v, d): size for v, d in peers if (size := shape_of(v)[d]) is not None}
    pending = list(sizes)
    while pending:
        known = pending.pop()
        for peer in peers[known]:
            if peer not in sizes:
                sizes[peer] = sizes[known]
                pending.append(peer)
    return sizes
