"""tosa's control flow as scf's, and `apply_scale` as arith."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.dialects.context import corrected_class
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.tosa.parameters import rounds_twice
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.passes.expand.builder import Expander, expansion


def _holds(b: Expander, condition: SSAValue) -> SSAValue:
    return b.element(condition, [0] * len(shape_of(condition)))


def _take_yielded(region: Region) -> list[SSAValue]:
    end = terminator_of(region)
    values = list(end.operands)
    Rewriter.erase_op(end)
    return values


def _end_with_yield(b: Expander, region: Region) -> None:
    with b.inside(region.block):
        b.add(scf.YieldOp(*_take_yielded(region)))


def _moved_to(b: Expander, op: Operation, kind: type[Operation], *operands: SSAValue) -> Operation:
    regions = [op.detach_region(region) for region in op.regions]
    return b.add(
        corrected_class(kind).create(
            operands=operands,
            result_types=op.result_types,
            regions=regions,
            attributes=op.attributes,
        )
    )


@expansion
def cond_if(
    b: Expander, op: Operation, condition: SSAValue, *given: SSAValue
) -> Sequence[SSAValue]:
    for region in op.regions:
        for argument, value in zip(region.block.args, given, strict=True):
            argument.replace_all_uses_with(value)
            region.block.erase_arg(argument)
        _end_with_yield(b, region)
    return _moved_to(b, op, scf.IfOp, _holds(b, condition)).results


@expansion
def while_loop(b: Expander, op: Operation, *starts: SSAValue) -> Sequence[SSAValue]:
    test, body = op.regions
    (condition,) = _take_yielded(test)
    with b.inside(test.block):
        b.add(scf.ConditionOp(_holds(b, condition), *test.block.args))
    _end_with_yield(b, body)
    return _moved_to(b, op, scf.WhileOp, *starts).results


@expansion
def apply_scale(b: Expander, op: Operation, *operands: SSAValue) -> SSAValue:
    from mesh_dialect.rules.local.quantized import scaled

    def compute(value: SSAValue, multiplier: SSAValue, shift: SSAValue) -> SSAValue:
        return scaled(b, value, multiplier, shift, rounds_twice(op))

    return b.map(operands, compute, i32) if is_tensor(operands[0]) else compute(*operands)
