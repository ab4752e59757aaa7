"""The StableHLO that our own passes put into a program in linalg, as loops and `arith`.

torch-mlir's scan, scatter and sort are partitioned as StableHLO's, and a few rules emit its simple
ops. Each function gives None for a form that we never emit, and that op stays.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import arith, math, tensor
from xdsl.dialects.builtin import IntegerType, f32, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.descriptions.arithmetic import Window
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.elements import bit_width, is_boolean, is_float
from mesh_dialect.dialects.properties import constant_of, integer
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.passes.mesh_to_mpi.conversions import convert, signless
from mesh_dialect.passes.mesh_to_mpi.scf_builder import counted_loop, when
from mesh_dialect.rules.local.scalars import INDEX, Index, neutral_element
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.rules.reductions import body_kinds

Results = Sequence[SSAValue] | None


def _constant(build: TensorBuilder, op: Operation) -> Results:
    value: Any = op.properties["value"]
    return [build.value(arith.ConstantOp(value, op.result_types[0]))]


def _is_integer(value: SSAValue) -> bool:
    element = element_of(value)
    return isinstance(element, IntegerType) and not is_boolean(element)


def _convert(build: TensorBuilder, op: Operation) -> Results:
    if not all(map(_is_integer, (*op.operands, *op.results))):
        return None
    element = element_of(op.results[0])
    return [build.map(op.operands, lambda x: convert(build, x, element), element)]


def _add(build: TensorBuilder, op: Operation) -> Results:
    element = element_of(op.results[0])
    if is_float(element):
        return [build.value(arith.AddfOp(op.operands[0], op.operands[1]))]
    if _is_integer(op.results[0]) and element == signless(element):
        return [build.value(arith.AddiOp(op.operands[0], op.operands[1]))]
    return None


def _scalar_op(build: TensorBuilder, op: Operation, operands: Sequence[SSAValue]) -> SSAValue:
    if op.name == "tensor.from_elements":
        return operands[0]
    if op.name == "stablehlo.and":
        return build.value(arith.AndIOp(operands[0], operands[1]))
    if op.name == "stablehlo.not":
        return build.value(arith.XOrIOp(operands[0], build.scalar(-1, operands[0].type)))
    if not operands:
        constant = build.value(op.clone())
        return build.element(constant) if is_tensor(constant) else constant
    element = element_of(op.results[0])
    if element == element_of(op.operands[-1]):  # The operands may be wider than in the body.
        element = operands[-1].type
    return build.value(
        op.create(operands=operands, result_types=[element], properties=op.properties)
    )


def _has_scalar_body(op: Operation) -> bool:
    *ops, _ = op.regions[0].block.ops
    others = "tensor.from_elements", "stablehlo.and", "stablehlo.not"
    values = [value for inner in ops for value in inner.results]
    return (
        all(each.name.startswith(("arith.", "math.", "complex.", *others)) for each in ops)
        and len(values) == len(ops)
        and not any(map(shape_of, values))
    )


def _apply(build: TensorBuilder, body: Block, arguments: Sequence[SSAValue]) -> SSAValue:
    """What a body on tensors of rank 0 gives for scalars."""
    scalars: dict[SSAValue, SSAValue] = dict(zip(body.args, arguments, strict=True))

    def scalar(value: SSAValue) -> SSAValue:
        if value in scalars:
            return scalars[value]
        return build.element(value) if is_tensor(value) else value

    *ops, end = body.ops
    for op in ops:
        scalars[op.results[0]] = _scalar_op(build, op, [*map(scalar, op.operands)])
    return scalar(end.operands[0])


def _fill(
    build: TensorBuilder,
    target: SSAValue,
    sizes: Sequence[Index],
    body: Callable[[Sequence[SSAValue], SSAValue], SSAValue],
    place: Sequence[SSAValue] = (),
) -> SSAValue:
    """Calls `body(place, target)` at each place within `sizes`. It gives the next `target`."""
    if len(place) == len(sizes):
        return body(place, target)

    def trip(index: SSAValue, target: SSAValue) -> list[SSAValue]:
        return [_fill(build, target, sizes, body, [*place, index])]

    return counted_loop(build, 0, sizes[len(place)], trip, [target])[0]


def _at(build: TensorBuilder, place: Sequence[SSAValue], d: int, index: Index) -> list[SSAValue]:
    return [*place[:d], build.index(index), *place[d + 1 :]]


def _put(
    build: TensorBuilder, scalar: SSAValue, target: SSAValue, place: Sequence[SSAValue]
) -> SSAValue:
    return build.value(tensor.InsertOp(scalar, target, place))


def _accumulator(element: Attribute) -> Attribute:
    return f32 if is_float(element) and bit_width(element) < 32 else element


def _scan(build: TensorBuilder, op: Operation) -> Results:
    """A window as long as the dimension. With more padding, the first results have no rows."""
    window, body = describe(op), op.regions[0].block
    if not isinstance(window, Window) or len(op.results) != 1 or len(window.slides) > 1:
        return None
    source, start = op.operands
    element, kinds = element_of(source), body_kinds(body)
    if not kinds or not _has_scalar_body(op) or element != element_of(op.results[0]):
        return None
    if (number := constant_of(start)) is None or number != neutral_element(kinds[0], element):
        return None
    if not window.slides:
        return [source]
    ((d, slide),) = window.slides.items()
    rows = slide.size
    empty_results = slide.low - (rows - 1)
    is_plain = (slide.stride, slide.high, slide.base_dilation, slide.dilation) == (1, 0, 1, 1)
    if not is_plain or rows != shape_of(source)[d] or empty_results < 0:
        return None
    neutral, wide = build.element(start), _accumulator(element)

    def scan_row(place: Sequence[SSAValue], target: SSAValue) -> SSAValue:
        def trip(row: SSAValue, total: SSAValue, target: SSAValue) -> list[SSAValue]:
            term = convert(build, build.element(source, _at(build, place, d, row)), wide)
            total = _apply(build, body, [total, term])
            into = _at(build, place, d, build.plus(row, empty_results))
            return [total, _put(build, convert(build, total, element), target, into)]

        return counted_loop(build, 0, rows, trip, [convert(build, neutral, wide), target])[1]

    result = build.full(build.sizes(source, {d: rows + empty_results}), neutral)
    return [_fill(build, result, build.sizes(source, {d: 1}), scan_row)]


def _scatter(build: TensorBuilder, op: Operation) -> Results:
    """A window that sticks out of the table is skipped."""
    if len(op.results) != 1 or not _has_scalar_body(op):
        return None
    table, indices, updates = op.operands
    attribute: Any = op.properties["scatter_dimension_numbers"]
    numbers = attribute.data
    if numbers.input_batching_dims or element_of(table) != element_of(op.results[0]):
        return None
    table_sizes, update_sizes = build.sizes(table), build.sizes(updates)
    windowed = (d for d in range(len(table_sizes)) if d not in numbers.inserted_window_dims)
    windows: Mapping[int, int] = dict(zip(windowed, numbers.update_window_dims, strict=True))

    def start_along(d: int, place: Sequence[SSAValue]) -> Index:
        if d not in numbers.scatter_dims_to_operand_dims:
            return 0
        at: list[Index] = [index for u, index in enumerate(place) if u not in windows.values()]
        if numbers.index_vector_dim < len(shape_of(indices)):
            at.insert(numbers.index_vector_dim, numbers.scatter_dims_to_operand_dims.index(d))
        return convert(build, build.element(indices, at), INDEX)

    def update(place: Sequence[SSAValue], table: SSAValue) -> SSAValue:
        target, fits = [], [build.compare("eq", 0, 0)]
        for d, size in enumerate(table_sizes):
            start = start_along(d, place)
            length = update_sizes[windows[d]] if d in windows else 1
            fits.append(build.compare("sge", start, 0))
            fits.append(build.compare("sle", start, build.minus(size, length)))
            target.append(build.index(build.plus(start, place[windows[d]] if d in windows else 0)))

        def write() -> list[SSAValue]:
            terms = build.element(table, target), build.element(updates, place)
            return [_put(build, _apply(build, op.regions[0].block, terms), table, target)]

        return when(build, build.all_of(fits), write, lambda: [table])[0]

    return [_fill(build, table, update_sizes, update)]


class _Sorter:
    """A stable merge sort of the positions in each row. An *order* is a tensor of positions."""

    def __init__(self, build: TensorBuilder, op: Operation) -> None:
        self._build, self._op = build, op
        self._sizes = build.sizes(op.operands[0])
        self._dimension = integer(op, "dimension", -1) % len(self._sizes)
        self._count = build.index(self._sizes[self._dimension])

    def _read(self, value: SSAValue, row: Sequence[SSAValue], position: Index) -> SSAValue:
        return self._build.element(value, _at(self._build, row, self._dimension, position))

    def _capped(self, index: Index, most: Index) -> SSAValue:
        build = self._build
        return build.value(arith.MinUIOp(build.index(index), build.index(most)))

    def _merge_two_runs(
        self,
        order: SSAValue,
        width: SSAValue,
        row: Sequence[SSAValue],
        first: SSAValue,
        merged: SSAValue,
    ) -> Sequence[SSAValue]:
        build = self._build
        middle = self._capped(build.plus(first, width), self._count)
        end = self._capped(build.plus(middle, width), self._count)
        last = build.minus(end, 1)

        def take(k: SSAValue, left: SSAValue, right: SSAValue, merged: SSAValue) -> list[SSAValue]:
            heads = [self._read(order, row, self._capped(index, last)) for index in (right, left)]
            pairs = [self._read(each, row, head) for each in self._op.operands for head in heads]
            precedes = _apply(build, self._op.regions[0].block, pairs)
            wins = build.all_of([build.compare("ult", right, end), precedes])
            is_right = build.value(arith.OrIOp(build.compare("uge", left, middle), wins))
            place = _at(build, row, self._dimension, k)
            return [
                build.select(is_right, left, build.index(build.plus(left, 1))),
                build.select(is_right, build.index(build.plus(right, 1)), right),
                _put(build, build.select(is_right, *heads), merged, place),
            ]

        return counted_loop(build, first, end, take, [first, middle, merged])[2:]

    def _merge_all_runs(self, level: SSAValue, order: SSAValue) -> list[SSAValue]:
        build = self._build
        width = build.value(arith.ShLIOp(build.index(1), level))

        def merge_row(row: Sequence[SSAValue], merged: SSAValue) -> SSAValue:
            merge = partial(self._merge_two_runs, order, width, row)
            return counted_loop(build, 0, self._count, merge, [merged], build.times(width, 2))[0]

        rows = build.sizes(order, {self._dimension: 1})
        return [_fill(build, build.empty(self._sizes, INDEX), rows, merge_row)]

    def _permuted(self, operand: SSAValue, order: SSAValue) -> SSAValue:
        def pick(position: SSAValue) -> SSAValue:
            row = [*map(self._build.loop_index, range(len(self._sizes)))]
            return self._read(operand, row, position)

        return self._build.map([order], pick, element_of(operand))

    def results(self) -> list[SSAValue]:
        build = self._build
        leading_zeros = build.value(math.CountLeadingZerosOp(build.index_cast(self._count, i64)))
        levels = build.minus(64, build.index_cast(leading_zeros))
        start = build.map(self._op.operands[:1], lambda _: build.loop_index(self._dimension), INDEX)
        (order,) = counted_loop(build, 0, levels, self._merge_all_runs, [start])
        return [self._permuted(operand, order) for operand in self._op.operands]


def _sort(build: TensorBuilder, op: Operation) -> Results:
    return _Sorter(build, op).results() if _has_scalar_body(op) else None


EXPANSIONS: dict[str, Callable[[TensorBuilder, Operation], Results]] = {
    "stablehlo.add": _add,
    "stablehlo.constant": _constant,
    "stablehlo.convert": _convert,
    "stablehlo.optimization_barrier": lambda _, op: op.operands,
    "stablehlo.reduce_window": _scan,
    "stablehlo.scatter": _scatter,
    "stablehlo.sort": _sort,
}
