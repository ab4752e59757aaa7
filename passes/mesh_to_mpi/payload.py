"""The ops that LLVM 22 has no pass to lower, as others."""

from typing import Any

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_mpi import stablehlo
from mesh_dialect.passes.mesh_to_mpi.conversions import same_bits, signless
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


_EXPANSIONS = {"linalg.softmax": _softmax, "tensor.bitcast": _bitcast, **stablehlo.EXPANSIONS}


def expand_payload(module: ModuleOp) -> None:
    """The ops of a body come before the op that has it."""
    ops = module.walk(region_first=True)
    for op in [op for op in ops if op.name in _EXPANSIONS and op.results]:
        build = TensorBuilder(Block())
        build.location = op.location
        if (values := _EXPANSIONS[op.name](build, op)) is None:
            continue
        pairs = zip(values, op.result_types, strict=True)
        results = [
            build.cast(value, type_) if is_tensor(value) else value for value, type_ in pairs
        ]
        Rewriter.inline_block(build.block, InsertPoint.before(op))
        Rewriter.replace_op(op, [], results)
