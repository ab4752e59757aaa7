"""The ops that LLVM 22 has no pass to lower, or lowers wrongly, as others."""

from typing import Any

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import ModuleOp, f64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.dialects.elements import integer_range, is_boolean, is_float, is_unsigned
from mesh_dialect.dialects.properties import constant_attr, integer
from mesh_dialect.dialects.tosa.parameters import rescaling_of
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_mpi import stablehlo
from mesh_dialect.passes.mesh_to_mpi.conversions import convert, same_bits, signless
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.sharding.reduction import Reduction


def _softmax(build: TensorBuilder, op: Operation) -> list[SSAValue]:
    value, dimension = op.operands[0], integer(op, "dimension")

    def statistic(rows: SSAValue, kind: Reduction, combiner: Any) -> SSAValue:
        start = build.full(build.sizes(rows, {dimension: 1}), build.neutral(kind, element_of(rows)))
        return build.reduce(rows, dimension, start, lambda a, b: build.value(combiner(a, b)))

    def power(x: SSAValue, largest: SSAValue) -> SSAValue:
        return build.value(math.ExpOp(build.value(arith.SubfOp(x, largest))))

    powers = build.map([value, statistic(value, Reduction.MAX, arith.MaximumfOp)], power)
    total = statistic(powers, Reduction.SUM, arith.AddfOp)
    return [build.map([powers, total], lambda a, b: build.value(arith.DivfOp(a, b)))]


def _bitcast(build: TensorBuilder, op: Operation) -> list[SSAValue]:
    element = element_of(op.results[0])

    def retype(x: SSAValue) -> SSAValue:
        bits = build.value(
            arith.BitcastOp(same_bits(build, x, signless(x.type)), signless(element))
        )
        return same_bits(build, bits, element)

    return [build.map(op.operands, retype, element)]


def _rescale(build: TensorBuilder, op: Operation) -> list[SSAValue] | None:
    """LLVM 22 reads an unsigned zero point as signed, unless it is a constant."""
    scaling = rescaling_of(op)
    points = zip(op.operands[3:], (scaling.reads_unsigned, scaling.writes_unsigned), strict=True)
    if not any(unsigned and constant_attr(point) is None for point, unsigned in points):
        return None
    from mesh_dialect.rules.local.quantized import rescale

    return [rescale(build, op, *op.operands)]


def _cast(build: TensorBuilder, op: Operation) -> list[SSAValue] | None:
    """LLVM 22 casts an unsigned integer as if it had a sign."""
    source, target = element_of(op.operands[0]), element_of(op.results[0])
    if not (is_unsigned(source) or is_unsigned(target)):
        return None

    def cast(x: SSAValue) -> SSAValue:
        if is_boolean(target):
            bits = same_bits(build, x, signless(source))
            return build.value(arith.CmpiOp(bits, build.scalar(0, bits.type), "ne"))
        if is_float(source):
            return _round_to_unsigned(build, x, target)
        return convert(build, x, target)

    return [build.map(op.operands, cast, target)]


def _round_to_unsigned(build: TensorBuilder, value: SSAValue, element: Attribute) -> SSAValue:
    """To the nearest number in its range. NaN gives 0."""
    _, most = integer_range(element)
    rounded = build.value(math.RoundEvenOp(convert(build, value, f64)))
    positive = build.value(arith.MaxnumfOp(rounded, build.scalar(0, f64)))
    fits = build.value(arith.CmpfOp(positive, build.scalar(float(most), f64), "olt"))
    bits = signless(element)
    inside = build.value(arith.FPToUIOp(positive, bits))  # pyright: ignore[reportArgumentType]
    chosen = build.value(arith.SelectOp(fits, inside, build.scalar(-1, bits)))
    return same_bits(build, chosen, element)


_EXPANSIONS = {
    "linalg.softmax": _softmax,
    "tensor.bitcast": _bitcast,
    "tosa.cast": _cast,
    "tosa.rescale": _rescale,
    **stablehlo.EXPANSIONS,
}


def expand_payload(module: ModuleOp) -> None:
    """The ops of a body come before the op that has it."""
    ops = module.walk(region_first=True)
    pending = [op for op in ops if op.name in _EXPANSIONS and op.results]
    for op in pending:
        with emitting_before(op) as build:
            values = _EXPANSIONS[op.name](build, op)
            if values is None:
                continue
            pairs = zip(values, op.result_types, strict=True)
            results = [
                build.cast(value, type_) if is_tensor(value) else value for value, type_ in pairs
            ]
            pending += (new for new in build.block.ops if new.name == "tensor.bitcast")
        Rewriter.replace_op(op, [], results)
