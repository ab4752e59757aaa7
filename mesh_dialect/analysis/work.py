"""What one op does, in the terms of the model of cost."""

import re
from math import prod

from xdsl.ir import Operation, SSAValue
from xdsl.traits import is_side_effect_free

from mesh_dialect.analysis.dead_code import has_no_effect
from mesh_dialect.analysis.flops import (
    is_expensive,
    matrix_flops,
    matrix_shape,
    multiplied_as,
    vector_flops,
)
from mesh_dialect.analysis.sends import send_of
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.trips import region_runs, unchanged_carry
from mesh_dialect.cost.buffers import collective_scratch
from mesh_dialect.cost.listing import Extent, Flow, Repeat, Role, Work
from mesh_dialect.descriptions.arithmetic import ArgMax, Contraction, LoopNest, Reduce, Window
from mesh_dialect.descriptions.base import Description
from mesh_dialect.descriptions.control import (
    CONTROL_FLOW,
    is_branch,
    is_control_flow,
    is_loop,
    links_of,
)
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import (
    Broadcast,
    Concat,
    Gather,
    Movement,
    Reshape,
    Scatter,
    Slice,
    Tile,
    Transpose,
    Update,
)
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.shortcuts import operands_in
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllSliceOp, PureCollectiveOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import is_tensor, known_product, shape_of

_VECTOR_ELEMENTS = 32
"""Joining rows from narrower pieces would keep the readers' loops from being vectorized."""
_LONGEST_UNROLLED = 16
"""A reduction over at most so many elements counts as elementwise."""


def extent_of(value: SSAValue) -> Extent:
    return Extent(tensor_bytes(value), not shape_of(value))


def work_of(op: Operation) -> Work:
    description = describe(op)
    role = _role(op, description)
    flops = matrix_flops(op, description)
    reads = [*map(tensor_bytes, operands_in(op))]
    is_slicing = type(op) is AllSliceOp
    if is_slicing or isinstance(description, Slice | Gather):
        reads[0] = tensor_bytes(op.results[0])
    copied = _copied_operands(op, description)
    is_map = role is Role.INLINE and isinstance(description, Elementwise | LoopNest | None)
    sends = description is None and isinstance(op, CollectiveOp) and not is_slicing
    return Work(
        role,
        tuple(map(extent_of, op.results)),
        tuple(reads),
        flops,
        vector_flops(op, description),
        element=multiplied_as(op) if flops else "",
        shape=matrix_shape(op, flops) if flops else None,
        send=send_of(op) if sends else None,  # pyright: ignore[reportArgumentType]
        scratch_bytes=max((reads[i] for i in copied), default=_scratch_bytes(op, description)),
        copied=copied,
        updated=_updated_operand(op, description),
        writes_piece=isinstance(description, Update | Scatter),
        repeat=_repeat(description),
        is_pointer=role is Role.VIEW or _takes_whole_rows(op, description),
        is_aligned=is_map or role is Role.VIEW,
        is_movement=isinstance(description, Movement),
        is_broadcast=isinstance(description, Broadcast),
        is_transpose=isinstance(description, Transpose),
        is_dot=isinstance(description, Contraction),
        is_generated=not any(map(is_tensor, operands_in(op))),
        is_pure=bool(op.results) and has_no_effect(op),
    )


def flow_of(op: Operation) -> Flow | None:
    """None unless `op` is control flow or a barrier."""
    if not is_control_flow(op):
        if op.name not in CONTROL_FLOW or op.regions:
            return None
        return Flow((), False, {i: i for i in range(len(op.results))}, ())
    unchanged = []
    for region in op.regions:
        arguments = region.first_block.args if region.first_block else ()
        starts = {argument.index: _start_of(op, argument) for argument in arguments}
        unchanged.append({i: start for i, start in starts.items() if start is not None})
    forwarded = {}
    for link in (links_of(op) or ()) if is_loop(op) else ():
        result = link.targets[-1]
        start = _start_of(op, link.targets[0])
        if start is not None and result.owner is op:
            forwarded[op.results.index(result)] = start
    return Flow(region_runs(op), is_branch(op), forwarded, unchanged)


def _start_of(loop: Operation, argument: SSAValue) -> int | None:
    """The number of the operand that every trip hands on as `argument`."""
    start = unchanged_carry(argument)
    if start is None:
        return None
    places = [i for i, operand in enumerate(loop.operands) if operand is start]
    from_end = argument.index - len(argument.owner.args)  # pyright: ignore[reportAttributeAccessIssue]
    own = len(loop.operands) + from_end
    return own if own in places else places[-1]


def _role(op: Operation, description: Description | None) -> Role:
    match description:
        case Reshape():
            return Role.VIEW
        case Update() | Scatter() | ArgMax():
            return Role.ROOT
        case Concat(dimension=dimension) if dimension == len(shape_of(op.results[0])) - 1 > 0:
            narrowest = min(shape_of(value)[-1] or 1 for value in op.operands)
            return Role.INLINE if narrowest >= _VECTOR_ELEMENTS else Role.ROOT
        case Elementwise() | Movement() | Broadcast() | Transpose() | Tile() | Gather():
            return Role.INLINE
        case Reduce(dimensions=dimensions):
            shape = shape_of(op.operands[0])
            is_short = known_product(shape[d] for d in dimensions) <= _LONGEST_UNROLLED
            return Role.INLINE if is_short else Role.ROOT
        case LoopNest(nest=nest, extents=extents) if not matrix_flops(op, description):
            loops = zip(extents, nest.iterators, strict=True)
            depth = prod(size or 1 for size, kind in loops if kind != "parallel")
            return Role.INLINE if depth <= _LONGEST_UNROLLED else Role.ROOT
        case None if isinstance(op, ShardOp):
            return Role.VIEW
        case None if isinstance(op, AllSliceOp) or _is_generated(op):
            return Role.INLINE
    return Role.OPAQUE


def _is_generated(op: Operation) -> bool:
    """A constant, an iota or an empty tensor."""
    has_inputs = op.regions or any(map(is_tensor, op.operands))
    return bool(op.results) and not has_inputs and is_side_effect_free(op)


def _repeat(description: Description | None) -> Repeat:
    if is_expensive(description):
        return Repeat.NEVER
    computes = isinstance(description, Elementwise | LoopNest | Reduce)
    return Repeat.IF_IT_READS_LITTLE if computes else Repeat.ALWAYS


def _updated_operand(op: Operation, description: Description | None) -> int | None:
    match description.inner if isinstance(description, Window) else description:
        case Update(into=into):
            return into
        case Scatter() if len(op.results) == 1:
            return 0
        case Contraction() | LoopNest() if len(op.results) == 1 and op.regions:
            return len(op.operands) - 1  # The destination of a structured op.
    return None


def _takes_whole_rows(op: Operation, description: Description | None) -> bool:
    if not isinstance(description, Slice):
        return False
    rows = zip(description.ranges, shape_of(op.operands[0]), strict=True)
    is_whole = [taken.size in (-1, size) for taken, size in rows]
    return all(is_whole[1:]) and all(taken.stride == 1 for taken in description.ranges)


def _is_matrix(dot: Contraction, operand: int) -> bool:
    """Whether it reads as (batch, rows, columns). Only without a batch may it be transposed."""
    shared = set(sum(dot.operands[0], ())) & set(sum(dot.operands[1], ()))
    factors = sum(dot.operands[operand], ())
    kinds = "".join("s" if f in dot.summed else "b" if f in shared else "f" for f in factors)
    return re.fullmatch(("b*f*s*|s*f*", "b*s*f*|f*s*")[operand], kinds) is not None


def _copied_operands(op: Operation, description: Description | None) -> tuple[int, ...]:
    if isinstance(description, Contraction) and not op.regions:
        return tuple(i for i in (0, 1) if not _is_matrix(description, i))
    return (0,) if isinstance(description, Window) else ()


def _scratch_bytes(op: Operation, description: Description | None) -> int:
    if description is None and isinstance(op, PureCollectiveOp):
        name = op.name.removeprefix("mesh.")
        dimension = op.cut_dimension or op.joined_dimension or 0
        return collective_scratch(name, dimension, tensor_bytes(op.input), tensor_bytes(op.result))
    if description is None and len(op.regions) == 2 and op.operands and not is_control_flow(op):
        # A pool's gradient, which selects and scatters, has an index for each dimension.
        return tensor_bytes(op.operands[0]) * len(shape_of(op.operands[0]))
    return 0
