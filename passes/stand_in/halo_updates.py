"""Results with halos, filled as upstream fills them: by one `shard.update_halo`, or by none."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import shard, tensor
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    SymbolRefAttr,
    i16,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.dialects.shard import UpdateHaloOp
from mesh_dialect.dialects.slices import static_slice_lists
from mesh_dialect.ir.blocks import HALO_SIZES, lists_in
from mesh_dialect.ir.interface import INTERFACE, GlobalTensor, read_texts
from mesh_dialect.ir.types import is_dynamic, shape_of, with_shape
from mesh_dialect.rules.local.tensors import static_shape


class _Layout(NamedTuple):
    whole: GlobalTensor
    halos: Mapping[int, tuple[int, ...]]
    """The rows before and after a tile, by dimension."""

    def halo(self, dimension: int) -> tuple[int, ...]:
        return self.halos.get(dimension, (0, 0))


def write_halo_updates(function: FuncOp) -> None:
    """`function` is partitioned, and in the shard dialect. A bad record is a ValueError."""
    if (end := function.get_return_op()) is None:
        return
    arguments = dict(_layouts(function, "arguments", function.arg_attrs))
    uniform = [
        argument
        for argument, text in zip(function.args, _recorded(function, "arguments"), strict=False)
        if not text or not GlobalTensor.parse(text).placement.sharding.axes
    ]
    for i, layout in _layouts(function, "results", function.res_attrs):
        result = end.operands[i]
        if is_dynamic([result]) or (core := _core(result, layout)) is None:
            continue
        filled = [function.args[j] for j, own in arguments.items() if own == layout]
        ops = _with_halos(core, result, filled, uniform, layout) or _updated(core, result, layout)
        for op in ops:
            op.location = end.location
        Rewriter.insert_op(ops, InsertPoint.before(end))
        end.operands[i] = ops[-1].results[0]
        erase_behind([result])


def _recorded(function: FuncOp, side: str) -> list[str]:
    record = function.attributes[INTERFACE]
    if not isinstance(record, DictionaryAttr):
        raise ValueError("expected a dictionary")
    return read_texts(record, side)


def _layouts(
    function: FuncOp, side: str, attributes: ArrayAttr[DictionaryAttr] | None
) -> Iterator[tuple[int, _Layout]]:
    entries = zip(_recorded(function, side), attributes or (), strict=False)
    for i, (text, entry) in enumerate(entries):
        halos = {d: own for d, own in lists_in(entry.data, HALO_SIZES).items() if any(own)}
        if text and halos:
            yield i, _Layout(GlobalTensor.parse(text), halos)


def _core(result: SSAValue, layout: _Layout) -> SSAValue | None:
    """The tile to which the halos were joined, if they come from its next neighbours."""
    if any(axis.size for axis in layout.whole.placement.sharding.axes):
        return None
    value = result
    for d, (before, after) in reversed([*layout.halos.items()]):
        joining = value.owner
        if not isinstance(joining, Operation) or joining.name != "tensor.concat":
            return None
        rows = static_shape(value)[d] - before - after
        lengths = [static_shape(piece)[d] for piece in joining.operands]
        if lengths != [n for n in (before, rows, after) if n] or rows < max(before, after):
            return None
        value = joining.operands[1 if before else 0]
    return value


def _cut_from(value: SSAValue, filled: Sequence[SSAValue], layout: _Layout) -> SSAValue | None:
    """The one of `filled` from which `value` is cut, by dropping just the halos."""
    offsets = [0] * len(shape_of(value))
    while isinstance(cut := value.owner, Operation) and cut.name == "tensor.extract_slice":
        starts, _, strides = static_slice_lists(cut)
        if len(cut.operands) > 1 or set(strides) != {1} or len(starts) != len(offsets):
            return None
        offsets = [offset + (start or 0) for offset, start in zip(offsets, starts, strict=True)]
        value = cut.operands[0]
    is_core = offsets == [layout.halo(d)[0] for d in range(len(offsets))]
    return value if is_core and value in filled else None


def _with_halos(
    core: SSAValue,
    result: SSAValue,
    filled: Sequence[SSAValue],
    uniform: Sequence[SSAValue],
    layout: _Layout,
) -> list[Operation] | None:
    """Elementwise ops on arguments whose halos are filled can run on those halos too."""
    grown: dict[SSAValue, SSAValue] = {}
    ops: list[Operation] = []
    pending = [core]
    while pending:
        value = pending.pop()
        if value in grown:
            continue
        if argument := _cut_from(value, filled, layout):
            grown[value] = argument
            continue
        op = value.owner
        if not isinstance(op, Operation) or not _may_run_on_halos(op):
            return None
        tiles = [operand for operand in op.operands if not _is_uniform(operand, uniform)]
        if not tiles or any(shape_of(tile) != shape_of(core) for tile in tiles):
            return None
        if missing := [tile for tile in tiles if tile not in grown]:
            pending += [value, *missing]
            continue
        copy = op.create(
            operands=[grown.get(operand, operand) for operand in op.operands],
            result_types=[with_shape(value.type, shape_of(result))],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
        )
        grown[value] = copy.results[0]
        ops.append(copy)
    return ops


def _may_run_on_halos(op: Operation) -> bool:
    """Halos beyond the tensor's ends hold anything, so they must not divide an integer."""
    scalar = describe(op)
    is_plain = len(op.results) == 1 and not op.regions
    return is_plain and isinstance(scalar, Elementwise) and scalar.function.nonzero is None


def _is_uniform(operand: SSAValue, uniform: Sequence[SSAValue]) -> bool:
    """Whether it is one number that every device has alike, such as a zero point."""
    is_one_number = all(size == 1 for size in shape_of(operand))
    return is_one_number and (operand in uniform or constant_attr(operand) is not None)


def _updated(core: SSAValue, result: SSAValue, layout: _Layout) -> list[Operation]:
    grid, sharding = layout.whole.placement
    sizes = static_shape(core)
    empty = tensor.EmptyOp([], result.type)
    offsets = [layout.halo(d)[0] for d in range(len(sizes))]
    inserted = tensor.InsertSliceOp.from_static_parameters(core, empty.tensor, offsets, sizes)
    split = [DenseArrayBase.from_list(i16, [a.number for a in axes]) for axes in sharding.split]
    halos = [rows for d, axes in enumerate(sharding.split) if axes for rows in layout.halo(d)]
    update = UpdateHaloOp.create(
        operands=[inserted.result],
        result_types=[result.type],
        properties={
            "grid": SymbolRefAttr(grid),
            "split_axes": shard.ShardAxesArrayAttr(ArrayAttr(split)),
            "static_halo_sizes": DenseArrayBase.from_list(i64, halos),
        },
    )
    return [empty, inserted, update]
