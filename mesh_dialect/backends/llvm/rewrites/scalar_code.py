"""Scalar ops that MLIR would lower to inexact code, or LLVM to code that it cannot vectorize."""

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp, bf16, f16, f32, f64, i16, i32
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.registry import scalar_function
from mesh_dialect.ir.symbols import lookup_function
from mesh_dialect.passes.mesh_to_mpi.conversions import convert
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.rules.local.tensors import TensorBuilder

_LIBRARY_FUNCTIONS = {"exponential_minus_one": "expm1", "log_plus_one": "log1p"}
"""MLIR makes `exp(x) - 1` and `log(1 + x)` of them, which lose all digits of a small x."""
_ON_BITS = "select", "bitcast"


def _widened(build: TensorBuilder, value: SSAValue) -> SSAValue:
    if value.type != bf16:
        return value
    bits = build.value(arith.ExtUIOp(build.value(arith.BitcastOp(value, i16)), i32))
    return build.value(arith.BitcastOp(build.value(arith.ShLIOp(bits, build.scalar(16, i32))), f32))


def _rounded_to_bf16(build: TensorBuilder, value: SSAValue) -> SSAValue:
    """To the nearest, and in a tie to even. LLVM would call a function for each element."""

    def upper_half(bits: SSAValue) -> SSAValue:
        return build.value(arith.ShRUIOp(bits, build.scalar(16, i32)))

    bits = build.value(arith.BitcastOp(value, i32))
    is_odd = build.value(arith.AndIOp(upper_half(bits), build.scalar(1, i32)))
    half = build.value(arith.AddiOp(is_odd, build.scalar(0x7FFF, i32)))
    nearest = build.value(arith.AddiOp(bits, half))
    quiet = build.value(arith.OrIOp(bits, build.scalar(1 << 22, i32)))
    chosen = build.select(build.value(arith.CmpfOp(value, value, "uno")), quiet, nearest)
    return build.value(arith.BitcastOp(build.value(arith.TruncIOp(upper_half(chosen), i16)), bf16))


def _call(build: TensorBuilder, module: ModuleOp, function: str, x: SSAValue) -> SSAValue:
    wide = convert(build, x, f64 if x.type == f64 else f32)
    name = function if x.type == f64 else f"{function}f"
    if lookup_function(module, name) is None:
        module.body.block.add_op(func.FuncOp.external(name, [wide.type], [wide.type]))
    return convert(build, build.value(func.CallOp(name, [wide], [wide.type])), x.type)


def _replacement(
    build: TensorBuilder, module: ModuleOp, op: Operation, scalar: Elementwise
) -> SSAValue:
    name, type_ = scalar.function.name, op.results[0].type
    operands = [_widened(build, value) for value in op.operands]
    wide = f32 if type_ == bf16 else type_
    if name in _LIBRARY_FUNCTIONS:
        result = _call(build, module, _LIBRARY_FUNCTIONS[name], operands[0])
    elif name == "cast" and operands[0].type == wide:
        result = operands[0]
    else:
        new = op.create(operands=operands, result_types=[wide], properties=op.properties)
        result = build.value(new)
    return _rounded_to_bf16(build, result) if type_ == bf16 else result


def _needs_replacing(op: Operation, scalar: Elementwise) -> bool:
    name, source, result = scalar.function.name, op.operands[0].type, op.results[0].type
    if name in _LIBRARY_FUNCTIONS:
        return result in (bf16, f16, f32, f64)
    rounds_twice = result == bf16 and (source not in (bf16, f32) or name == "round_directed")
    return bf16 in (source, result) and name not in _ON_BITS and not rounds_twice


def rewrite_scalar_code(module: ModuleOp) -> None:
    for op in list(module.walk()):
        if (
            len(op.results) == 1
            and (scalar := scalar_function(op))
            and _needs_replacing(op, scalar)
        ):
            with emitting_before(op) as build:
                replacement = _replacement(build, module, op, scalar)
            Rewriter.replace_op(op, [], [replacement])
