"""Emitting the steps of a resharding plan."""

from math import prod
from operator import add
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, SSAValue

from mesh_dialect.ir import collectives
from mesh_dialect.ir.collective_base import FieldValue
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.resharding.atoms import atoms_in, coarsest_atoms
from mesh_dialect.resharding.box_exchange import BoxExchange
from mesh_dialect.resharding.exchange import realignment
from mesh_dialect.resharding.plan import Plan, Step
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import Index, neutral_element
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding

_COLLECTIVES = {
    "all_gather": collectives.AllGatherOp,
    "all_reduce": collectives.AllReduceOp,
    "all_slice": collectives.AllSliceOp,
    "all_to_all": collectives.AllToAllOp,
    "reduce_scatter": collectives.ReduceScatterOp,
}


def emit_plan(
    build: DeviceBuilder, value: SSAValue, plan: Plan, source: Sharding, splat: Any
) -> SSAValue:
    """`splat` is the number that fills the tensor, if it is known."""
    original, kind = value.type, source.kind
    for step in plan.steps:
        if step.name == "reshape" and 0 in step.shape:
            value = _empty_tile(build, value, source, step)
        elif step.name == "reshape":
            value = build.reshape(value, [size or 0 for size in step.tile])
        elif step.name == "realign":
            d, size = step.dimension, step.shape[step.dimension] or 0
            tiles = shape_of(value)[d] or 0, step.tile[d] or 0
            edges = realignment(size, *tiles, build.mesh.group_size(step.axes))
            value = build.exchange(value, d, step.axes, edges)
        elif step.exchange is not None:
            value = _exchange(build, value, step.exchange, [size or 0 for size in step.tile])
        elif step.name == "collective_permute":
            value = build.permute(value, step.axes, step.target_axes)
        elif step.name == "to_partial":
            value = _to_partial(build, value, step, splat)
        else:
            value = _collective(build, value, step, kind)
        value = build.cast(value, with_shape(original, step.tile))
        kind = step.sharding.kind
    return value


def _empty_tile(build: DeviceBuilder, value: SSAValue, source: Sharding, step: Step) -> SSAValue:
    def size(d: int) -> Index:
        whole = step.shape[d] or build.times(
            build.size(value, d), build.group_size(source.split_of(d))
        )
        return build.divide_evenly(whole, build.group_size(step.sharding.split_of(d)))

    sizes = [size(d) if known is None else known for d, known in enumerate(step.tile)]
    return build.empty(sizes, element_of(value))


def _exchange(
    build: DeviceBuilder, value: SSAValue, exchange: BoxExchange, tile: list[int]
) -> SSAValue:
    axes, old, position = exchange.axes, static_shape(value), build.position(exchange.axes)
    devices, margins = range(build.mesh.group_size(axes) or 1), exchange.margins(old, tile)

    def corner(corners: dict[int, tuple[int, ...]]) -> list[Index]:
        along = (
            [corners[k][d] if k in corners else None for k in devices] for d in range(len(old))
        )
        return [build.per_device(axes, starts, position) for starts in along]

    def cut(whole: SSAValue, starts: list[Index], shape: tuple[int, ...]) -> SSAValue:
        return build.slice(whole, dict(enumerate(zip(starts, shape, strict=True))))

    lows = [low for low, _ in margins]
    sizes = [size + sum(own) for size, own in zip(tile, margins, strict=True)]
    result = blank = build.full(sizes, build.scalar(0, element_of(value)))
    for each in (*exchange.kept, *exchange.sent):
        boxes = list(each.widened(old))
        piece = cut(value, corner({box.sender: box.source for box in boxes}), each.shape)
        if boxes[0].sender != boxes[0].receiver:
            piece = build.send_pairs(piece, axes, {box.sender: box.receiver for box in boxes})
        places = {box.receiver: tuple(map(add, box.target, lows)) for box in boxes}
        starts = corner(places)
        # A device that gets nothing keeps what it has, unless later rounds overwrite it anyway.
        if len(places) < len(devices) and result is not blank:
            receives = build.per_device(axes, [int(k in places) for k in devices], position)
            kept = cut(result, starts, each.shape)
            piece = build.select(build.compare("eq", receives, 1), piece, kept)
        is_all = list(each.shape) == sizes
        result = piece if is_all else build.insert(piece, result, dict(enumerate(starts)))
    return cut(result, [*lows], (*tile,))


def _collective(build: DeviceBuilder, value: SSAValue, step: Step, kind: Reduction) -> SSAValue:
    op = _COLLECTIVES[step.name]
    fields: dict[str, FieldValue] = {"reduction": kind} if "reduction" in op.FIELDS else {}
    if any(axes != step.axes for _, axes in (*step.cuts, *step.joins)):
        return _on_several_dimensions(build, value, step, fields)
    for name, changes in ((op.CUT_FIELD, step.cuts), (op.JOIN_FIELD, step.joins)):
        if changes:
            fields[name] = changes[0][0]
    return build.collective(op, value, step.axes, **fields)


def _on_several_dimensions(
    build: DeviceBuilder, value: SSAValue, step: Step, fields: dict[str, FieldValue]
) -> SSAValue:
    """One collective cuts one dimension, so the pieces are first lined up along a new one."""
    mesh, op = build.mesh, _COLLECTIVES[step.name]
    counts = {d: mesh.group_size(axes) or 1 for d, axes in step.cuts}
    piece = [size // counts.get(d, 1) for d, size in enumerate(static_shape(value))]
    labelled = [
        entry
        for d, size in enumerate(piece)
        for entry in ([(True, counts[d])] if d in counts else []) + [(False, size)]
    ]
    value = build.reshape(value, [size for _, size in labelled])
    value = build.transpose(value, sorted(range(len(labelled)), key=lambda i: not labelled[i][0]))
    value = build.reshape(value, [prod(counts.values()), *piece])
    fields.update(dict.fromkeys(filter(None, (op.CUT_FIELD, op.JOIN_FIELD)), 0))
    value = build.collective(op, value, step.axes, **fields)
    if step.joins:
        joined = dict(step.joins)
        atoms = coarsest_atoms(mesh, sum(joined.values(), step.axes))
        senders = atoms_in(step.axes, atoms)
        value = build.reshape(value, [*(mesh.axis_size(atoms[i]) or 1 for i in senders), *piece])
        order = [
            place
            for d in range(len(piece))
            for place in (*map(senders.index, atoms_in(joined.get(d, ()), atoms)), len(senders) + d)
        ]
        value = build.transpose(value, order)
    return build.reshape(value, [size or 0 for size in step.tile])


def _is_neutral(splat: Any, kind: Reduction, element: Attribute) -> bool:
    """Copies of +0.0 add up to +0.0, but as a selection they would hide a negative number."""
    return kind != Reduction.SELECTION and splat == neutral_element(kind, element)


def _to_partial(build: DeviceBuilder, value: SSAValue, step: Step, splat: Any) -> SSAValue:
    kind, element = step.sharding.kind, element_of(value)
    if not step.joins:
        if kind.is_idempotent or _is_neutral(splat, kind, element):
            return value
        neutral = build.full(build.sizes(value), build.neutral(kind, element))
        first = build.compare("eq", build.position(step.axes), 0)
        return build.select(first, value, build.cast(neutral, value.type))
    ((d, axes),) = step.joins
    length, count = build.size(value, d), build.group_size(axes)
    if kind == Reduction.AVERAGE:
        integer = build.value(arith.IndexCastOp(build.index(count), i64))
        factor = build.value(arith.SIToFPOp(integer, element))  # pyright: ignore[reportArgumentType]
        value = build.map([value], lambda x: build.value(arith.MulfOp(x, factor)))
    whole = build.full(
        build.sizes(value, {d: build.times(length, count)}), build.neutral(kind, element)
    )
    return build.insert(value, whole, {d: build.times(build.position(axes), length)})
