"""Spells tosa, arithmetic on whole tensors and splats in linalg, which the other rewrites read."""

from functools import partial

from xdsl.dialects import arith, func, memref, tensor
from xdsl.dialects.builtin import ModuleOp, UnrealizedConversionCastOp, UnregisteredOp
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.backends.llvm.llvm_tools import run_passes
from mesh_dialect.backends.llvm.rewrites.nest_builder import is_signless
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.descriptions.movement import Concat, Update
from mesh_dialect.descriptions.registry import describe, scalar_function
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.elements import is_complex, is_quantized, is_tiny_float
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.properties import constant_attr, constant_number, name_of
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.types import element_of, is_buffer, is_tensor, shape_of
from mesh_dialect.passes.expand import expansion_of
from mesh_dialect.passes.mesh_to_mpi.conversions import signless
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.passes.support.inlining import inline_call, may_inline
from mesh_dialect.rules.local.tensors import TensorBuilder

_TO_LINALG = (
    "func.func(tosa-optional-decompositions,tosa-to-scf,tosa-to-linalg-named,tosa-to-linalg),"
    "func.func(tosa-to-tensor,tosa-to-arith{include-apply-rescale},convert-elementwise-to-linalg)"
)


def _is_parameter(value: SSAValue) -> bool:
    """A shape, a zero point or a scale, which tosa's lowering must see as a constant."""
    return constant_attr(value) is not None and len(shape_of(value)) < 2


def _outlined(op: Operation, name: str) -> tuple[func.FuncOp, list[SSAValue]]:
    """A function that does what `op` does, and its arguments."""
    arguments = [value for value in dict.fromkeys(op.operands) if not _is_parameter(value)]
    body = Block(arg_types=[value.type for value in arguments])
    values: dict[SSAValue, SSAValue] = dict(zip(arguments, body.args, strict=True))
    for value in op.operands:
        if value not in values:
            assert isinstance(value.owner, Operation)
            body.add_op(value.owner.clone(values))
    copy = op.clone(values)
    body.add_ops([copy, func.ReturnOp(*copy.results)])
    return func.FuncOp(name, (body.arg_types, op.result_types), Region(body)), arguments


def _lower_by_mlir(ops: list[Operation]) -> None:
    """Its passes get each op alone, so that we need not read the rest back."""
    if not ops:
        return
    outlined = [_outlined(op, f"op{number}") for number, op in enumerate(ops)]
    text = print_module(ModuleOp([function for function, _ in outlined]), debuginfo=True)
    has_unknown_ops = any(isinstance(op, UnregisteredOp) for op in ops)
    flags = ["--mlir-print-op-generic"] if has_unknown_ops else []
    text = run_passes(f"{_TO_LINALG},canonicalize", text, *flags)
    lowered = read_module(text, ctx=make_context(allow_unregistered=has_unknown_ops))
    calls = []
    for op, (_, arguments) in zip(ops, outlined, strict=True):
        calls.append(func.CallOp("lowered", arguments, op.result_types))
        Rewriter.insert_op(calls[-1], InsertPoint.before(op))
    for op, call, function in zip(ops, calls, lowered.ops, strict=True):
        for inner in function.walk():
            inner.location = op.location
        Rewriter.replace_op(op, [], call.results)
        inline_call(call, function.regions[0].block)


def _tensor_ops(module: ModuleOp, *dialects: str) -> list[Operation]:
    """Those that compute a tensor from operands, without a region."""
    ops = (op for op in module.walk() if name_of(op).partition(".")[0] in dialects)
    return [op for op in ops if op.operands and not op.regions and any(map(is_tensor, op.results))]


def _lower_tosa(module: ModuleOp) -> None:
    _lower_by_mlir(_tensor_ops(module, "tosa"))
    for op in [op for op in module.walk() if op.dialect_name() == "tosa"]:
        if op.name == "tosa.const":
            with emitting_before(op) as build:
                constant = build.value(arith.ConstantOp(op.properties["values"]))  # pyright: ignore
            Rewriter.replace_op(op, [], [constant])
        elif expand := expansion_of(op.name):  # Control flow, and `apply_scale` on scalars.
            expand(op)


def _on_scalars(build: TensorBuilder, op: Operation, *elements: SSAValue) -> SSAValue:
    given = iter(elements)
    operands = [next(given) if is_tensor(value) else value for value in op.operands]
    types = [element_of(op.results[0])]
    return build.value(op.create(operands=operands, result_types=types, properties=op.properties))


def _is_splat(value: SSAValue) -> bool:
    element = element_of(value)
    is_plain = not (is_complex(element) or is_tiny_float(element) or is_quantized(value))
    return is_plain and is_signless(element) and constant_number(value) is not None


def _changes_sign(op: Operation) -> bool:
    """MLIR lowers some of tosa's ops on unsigned tensors between casts that it cannot bufferize."""
    if not isinstance(op, UnrealizedConversionCastOp) or len(op.operands) != 1:
        return False
    return signless(element_of(op.operands[0])) == signless(element_of(op.results[0]))


def _as_loop_nest(build: TensorBuilder, op: Operation) -> SSAValue | None:
    (result,) = op.results
    element = element_of(result)
    if _is_splat(result) and shape_of(result):
        scalar = build.scalar(constant_number(result), element)
        return build.generated(build.sizes(result), element, [], lambda: scalar)
    if isinstance(op, tensor.SplatOp):
        dynamic = iter(op.operands[1:])
        sizes = [next(dynamic) if size is None else size for size in shape_of(result)]
        return build.generated(sizes, element, [], lambda: op.operands[0])
    tensors = [value for value in op.operands if is_tensor(value)]
    is_alike = {shape_of(value) for value in tensors} == {shape_of(result)}
    if is_alike and (_changes_sign(op) or (op.dialect_name() != "tosa" and scalar_function(op))):
        inputs = [(value, AffineMap.identity(len(shape_of(result)))) for value in tensors]
        compute = partial(_on_scalars, build, op)
        return build.generated(build.sizes(tensors[0]), element, inputs, compute)
    return None


def _copy_in_loops(op: memref.CopyOp) -> None:
    """MLIR would call its generic `memrefCopy` for a buffer with gaps."""
    source, target = op.operands
    if is_buffer(source) and is_buffer(target):
        with emitting_before(op) as build:
            build.add(linalg.CopyOp([source], [target], []))
        Rewriter.erase_op(op)


def _is_step(op: Operation) -> bool:
    """A call in a loop of a function that joins or updates tensors, as a stencil does."""
    around = op.parent_op()
    if around is None or not is_loop(around) or not may_inline(op):
        return False
    callee = callee_of(op)
    assert callee is not None
    return any(isinstance(describe(inner), Concat | Update) for inner in callee.body.ops)


def convert_to_loop_nests(module: ModuleOp) -> None:
    for call in [*filter(_is_step, module.walk())]:
        inline_call(call)  # Its loop can then keep the grid in place.
    _lower_tosa(module)
    erase_dead_ops(module)
    for op in list(module.walk()):
        if isinstance(op, memref.CopyOp):
            _copy_in_loops(op)
        elif len(op.results) == 1 and is_tensor(op.results[0]):
            with emitting_before(op) as build:
                replacement = _as_loop_nest(build, op)
            if replacement is not None:
                Rewriter.replace_op(op, [], [replacement])
    _lower_by_mlir(_tensor_ops(module, "arith", "math", "complex"))  # Such as those of two results.
