"""Contractions and convolutions become calls of `product.c`, and narrow floats are summed in f32.

A nest qualifies if it sums the product of two terms that each come from one tensor. A term may be
more than an element, such as one that is widened and less its zero point: it is computed first.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product, starmap, takewhile
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith, bufferization, complex, func, memref
from xdsl.dialects.builtin import (
    ComplexType,
    IntegerType,
    MemRefType,
    ModuleOp,
    StridedLayoutAttr,
    UnitAttr,
    bf16,
    f16,
    f32,
    f64,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineMap
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops, has_no_effect
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    extents,
    is_signless,
    known_extents,
    loops_in,
    nest_of,
    point_of,
    reduced_loops,
    results_of,
)
from mesh_dialect.dialects.elements import bit_width, byte_size, is_float
from mesh_dialect.dialects.linalg.structured import Structured
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.symbols import lookup_function
from mesh_dialect.ir.types import element_of, shape_of, to_sentinels
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import convert
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.passes.mesh_to_mpi.library import Library
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder, dynamic_part, static_part
from mesh_dialect.runtime.kernels.folds import fold_of, needs

PRODUCT = "mesh_product_{}"
"""The C function for an element type."""
_FEWEST_MULTIPLICATIONS = 2048
"""In one matrix product. Fewer are quicker in plain loops."""
_INTEGER_DIVISIONS = {
    *("arith.divsi", "arith.ceildivsi", "arith.floordivsi", "arith.remsi"),
    *("arith.divui", "arith.ceildivui", "arith.remui"),
    "math.ipowi",  # It divides for a negative exponent.
}


class _Term(NamedTuple):
    value: SSAValue
    """In the body."""
    operand: int
    indexing: AffineMap


class _Loops(NamedTuple):
    """The result is a dense array over the first three."""

    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]

    @property
    def kept(self) -> list[int]:
        return self.batch + self.rows + self.columns


def _summing_type(element: Attribute) -> Attribute | None:
    if isinstance(element, IntegerType) and is_signless(element) and 1 < bit_width(element) <= 64:
        return i32 if bit_width(element) <= 32 else i64
    if isinstance(element, ComplexType) and element.element_type in (f32, f64):
        return element
    return {f16: f32, bf16: f32, f32: f32, f64: f64}.get(element)


def _is_linear(indexing: AffineMap) -> bool:
    kinds = {
        part.kind
        for index in indexing.results
        for part in index.dfs()
        if isinstance(part, AffineBinaryOpExpr)
    }
    return kinds <= {AffineBinaryOpKind.Add, AffineBinaryOpKind.Mul}


def _may_trap(op: Operation) -> bool:
    """Only arithmetic is known not to. A `tensor.extract` may read out of range."""
    return op.dialect_name() not in ("arith", "complex", "math") or op.name in _INTEGER_DIVISIONS


def _reads_all_of(nest: Structured, operand: int) -> bool:
    indices = nest.maps[operand].results
    has_trips = all(known_extents(nest))
    return has_trips and len(set(loops_in(indices))) == len(indices)


def _term(nest: Structured, value: SSAValue) -> _Term | None:
    needed = needs(nest, [value])
    varying = [operand for operand in needed.operands if nest.maps[operand].used_dims()]
    counts = any(inner.name == "linalg.index" for op in needed.ops for inner in op.walk())
    if len(varying) != 1 or counts or not _is_linear(nest.maps[varying[0]]):
        return None
    # The term is computed for each element of its operand, also for those that the nest skips.
    if any(map(_may_trap, needed.ops)) and not _reads_all_of(nest, varying[0]):
        return None
    return _Term(value, varying[0], nest.maps[varying[0]])


def _as_matrices(nest: Structured, terms: list[_Term]) -> tuple[_Loops, list[_Term]] | None:
    """The loops, and the terms in their order: the first has the rows, the second the columns."""
    sizes = known_extents(nest)
    order = loops_in(nest.maps[-1].results)
    kept = [loop for loop in order if sizes[loop] != 1]
    first, second = (term.indexing.used_dims() for term in terms)
    rows = [loop for loop in kept if loop in first - second]
    columns = [loop for loop in kept if loop in second - first]
    depth = reduced_loops(nest)
    trips = (sizes[loop] for loop in rows + columns + depth)
    size = prod(_FEWEST_MULTIPLICATIONS if count is None else count for count in trips)
    if not rows or not columns or size < _FEWEST_MULTIPLICATIONS:
        return None
    if kept.index(rows[-1]) > kept.index(columns[-1]):
        rows, columns, terms = columns, rows, terms[::-1]
    # If the result ends in a matrix, as a convolution's does, then it needs no transposing.
    last_columns = list(takewhile(columns.__contains__, kept[::-1]))[::-1]
    earlier = kept[: len(kept) - len(last_columns)]
    last_rows = list(takewhile(rows.__contains__, earlier[::-1]))[::-1]
    if last_rows and last_columns:
        rows, columns = last_rows, last_columns
    batch = [loop for loop in order if loop not in rows + columns]
    return _Loops(batch, rows, columns, depth), terms


def _tensor_of(build: TensorBuilder, nest: Structured, term: _Term, element: Attribute) -> SSAValue:
    """The term's value for each element of its operand."""
    source = nest.inputs[term.operand]
    if term.value is nest.body.args[term.operand] and term.value.type == element:
        return source
    point = point_of(range(len(shape_of(source))))
    new = NestBuilder(build, len(point), [build.empty(build.sizes(source), element)])
    needed = needs(nest, [term.value])
    values: dict[SSAValue, SSAValue] = {
        nest.body.args[i]: new.read(
            nest.inputs[i], point if i == term.operand else nest.maps[i].results
        )
        for i in needed.operands
    }
    for op in needed.ops:
        new.build.add(op.clone(values))
    return new.finish([convert(new.build, values[term.value], element)], point).results[0]


def _strided_buffer(build: TensorBuilder, value: SSAValue) -> SSAValue:
    """Of any layout, so that a slice needs no copy."""
    rank = len(shape_of(value))
    layout = StridedLayoutAttr([None] * rank, None)
    type_ = MemRefType(element_of(value), to_sentinels(shape_of(value)), layout)
    properties = {"read_only": UnitAttr()}
    return build.value(
        bufferization.ToBufferOp.create(
            operands=[value], result_types=[type_], properties=properties
        )
    )


def _address_and_steps(
    build: TensorBuilder, buffer: SSAValue, indexing: AffineMap
) -> tuple[SSAValue, list[Index]]:
    """Of the first element that is read; and for each loop, how many elements a trip moves on."""
    assert isinstance(buffer.type, MemRefType)
    layout = build.add(memref.ExtractStridedMetaDataOp(buffer))

    def distance(indices: Sequence[int]) -> Index:
        total: Index = 0
        for index, stride in zip(indices, layout.strides, strict=True):
            total = build.plus(total, build.times(index, stride))
        return total

    loops = range(indexing.num_dims)
    first = indexing.eval([0] * len(loops), [])
    steps = []
    for loop in loops:
        second = indexing.eval([int(other == loop) for other in loops], [])
        steps.append(distance([b - a for a, b in zip(first, second, strict=True)]))
    start = build.plus(layout.offset, distance(first))
    offset = build.times(start, byte_size(buffer.type.element_type))
    return build.index(build.plus(layouts.address_of(build, buffer), offset)), steps


class _Products:
    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._library = Library(module, "")
        self._numbers: dict[str, int] = {}

    def emit(
        self, build: TensorBuilder, nest: Structured, loops: _Loops, terms: list[_Term]
    ) -> SSAValue:
        """The sum of products, with a dimension for each of the kept loops."""
        element = _summing_type(element_of(nest.outputs[0]))
        assert element is not None
        left, right = (_tensor_of(build, nest, term, element) for term in terms)
        multiply = partial(self._call, build, extents(build, nest), loops, terms)
        if not isinstance(element, ComplexType):
            return multiply(left, right)

        def parts(value: SSAValue) -> list[SSAValue]:
            return [
                build.map([value], lambda x, part=part: build.value(part(x)), element.element_type)
                for part in (complex.ReOp, complex.ImOp)
            ]

        def joined(ac: SSAValue, ad: SSAValue, bc: SSAValue, bd: SSAValue) -> SSAValue:
            real = build.value(arith.SubfOp(ac, bd))
            return build.value(complex.CreateOp(real, build.value(arith.AddfOp(ad, bc)), element))

        return build.map([*starmap(multiply, product(parts(left), parts(right)))], joined, element)

    def _call(
        self,
        build: TensorBuilder,
        sizes: list[Index],
        loops: _Loops,
        terms: list[_Term],
        *tensors: SSAValue,
    ) -> SSAValue:
        element = element_of(tensors[0])
        name = PRODUCT.format(element)
        if lookup_function(self._module, name) is None:
            self._module.body.block.add_op(func.FuncOp.external(name, [INDEX] * 4, []))
        shape = [sizes[loop] for loop in loops.kept]
        type_ = MemRefType(element, to_sentinels(static_part(shape)))
        result = build.value(memref.AllocOp(dynamic_part(shape), [], type_, layouts.ALIGNMENT))
        buffers = [_strided_buffer(build, tensor) for tensor in tensors]

        def call(left: SSAValue, right: SSAValue, result: SSAValue, *sizes: SSAValue) -> None:
            left_address, left_steps = _address_and_steps(build, left, terms[0].indexing)
            right_address, right_steps = _address_and_steps(build, right, terms[1].indexing)
            words: list[Index] = []
            for group in loops:
                words.append(len(group))
                for loop in group:
                    words += sizes[loop], left_steps[loop], right_steps[loop]
            table = build.value(memref.AllocaOp.get(INDEX, shape=[len(words)]))
            for place, word in enumerate(words):
                build.add(memref.StoreOp.get(build.index(word), table, [build.index(place)]))
            others = [layouts.address_of(build, buffer) for buffer in (result, table)]
            build.add(func.CallOp(name, [left_address, right_address, *others], []))

        arguments = [*buffers, result, *map(build.index, sizes)]
        form = str([loops, *(str(t.indexing) for t in terms), *(str(a.type) for a in arguments)])
        number = self._numbers.setdefault(form, len(self._numbers))
        self._library.helper(build, ("mesh", "product", number), call, arguments, ())
        return build.value(bufferization.ToTensorOp(result, restrict=True, writable=True))


def _sum_in_f32(build: TensorBuilder, nest: Structured, terms: Sequence[SSAValue]) -> SSAValue:
    kept = loops_in(nest.maps[-1].results)
    sizes = extents(build, nest)
    start = build.full([sizes[loop] for loop in kept], build.scalar(-0.0, f32))
    new = NestBuilder(build, len(sizes), [start])
    inputs = zip(nest.inputs, nest.maps, strict=False)
    arguments = [new.read(value, indexing.results) for value, indexing in inputs]
    unused = new.build.scalar(0, element_of(nest.outputs[0]))
    values = new.inline(nest, point_of(range(len(sizes))), [*arguments, unused])
    term, *factors = (convert(new.build, values.get(term, term), f32) for term in terms)
    if factors:
        term = new.build.value(arith.MulfOp(term, factors[0]))
    total = new.build.value(arith.AddfOp(new.accumulators[0], term))
    return new.finish([total], point_of(kept)).results[0]


def _is_zero(value: SSAValue) -> bool:
    nest = nest_of(value.owner)
    if nest is None or reduced_loops(nest):
        return False
    arguments: dict[SSAValue, SSAValue] = dict(zip(nest.body.args, nest.inputs, strict=False))
    return all(constant_number(element) == 0 for element in results_of(nest, arguments))


def _added_to_output(
    build: TensorBuilder, nest: Structured, total: SSAValue, order: list[int], adds: bool
) -> SSAValue:
    """`total` has a dimension for each loop in `order`."""
    (output,) = nest.outputs
    element = element_of(output)
    written = nest.maps[-1].results
    places = [written.index(loop) for loop in point_of(order)]
    if not adds and element == element_of(total) and places == list(range(len(written))):
        return build.cast(total, output.type)
    point = point_of(range(len(written)))
    new = NestBuilder(build, len(point), [build.empty(build.sizes(output), element)])
    value = new.read(total, point_of(places))
    if adds:
        addend = convert(new.build, new.read(output, point), value.type)
        add = arith.AddfOp if is_float(element) else arith.AddiOp
        if isinstance(element, ComplexType):
            add = complex.AddOp
        value = new.build.value(add(addend, value))
    return new.finish([convert(new.build, value, element)], point).results[0]


def _rewrite(op: Operation, nest: Structured, products: _Products) -> None:
    fold = fold_of(nest, 0)
    element = element_of(op.results[0])
    if fold is None or fold.combiner.function.name != "add" or not _summing_type(element):
        return
    terms = [term for value in fold.terms if (term := _term(nest, value))]
    matrices = _as_matrices(nest, terms) if len(terms) == 2 and has_no_effect(op) else None
    with emitting_before(op) as build:
        if matrices:
            total = products.emit(build, nest, *matrices)
            adds = not _is_zero(nest.outputs[0])
            result = _added_to_output(build, nest, total, matrices[0].kept, adds)
        elif element in (f16, bf16):
            total = _sum_in_f32(build, nest, fold.terms)
            result = _added_to_output(build, nest, total, loops_in(nest.maps[-1].results), True)
        else:
            return
    Rewriter.replace_op(op, [], [result])


def call_matrix_products(module: ModuleOp) -> None:
    products = _Products(module)
    for op in list(module.walk()):
        if len(op.results) == 1 and (nest := nest_of(op)) and reduced_loops(nest):
            _rewrite(op, nest, products)
    erase_dead_ops(module)
