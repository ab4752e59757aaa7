"""`test-constant-fold`, named as in MLIR: xDSL's canonicalization with the folds that it lacks."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerAttr, IntegerType, ModuleOp
from xdsl.ir import Operation
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.transforms.canonicalize import CanonicalizationRewritePattern

from mesh_dialect.dialects.dense import scalar_attr
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.runtime.constants import Evaluator


class _DropSameCast(RewritePattern):
    """tensor.cast to the type that the value has -> the value."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.name == "tensor.cast" and op.operand_types == op.result_types:
            rewriter.replace(op, [], op.operands)


class _FoldIntegers(RewritePattern):
    """An arith op on integer constants -> a constant, unless it is undefined, like x / 0."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not op.name.startswith("arith.") or not op.operands or len(op.results) != 1:
            return
        type_ = op.results[0].type
        known = all(isinstance(constant_attr(operand), IntegerAttr) for operand in op.operands)
        if not known or not isinstance(type_, IntegerType | IndexType):
            return
        if (result := Evaluator().of(op.results[0])) is not None:
            constant = arith.ConstantOp(scalar_attr(result.item(), type_))
            constant.location = op.location
            rewriter.replace(op, constant)


@dataclass(frozen=True)
class ConstantFoldPass(AtomicPass):
    """Folds constants, mesh queries and no-op casts, and erases what that leaves unused."""

    name = "test-constant-fold"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        patterns = [_DropSameCast(), _FoldIntegers(), CanonicalizationRewritePattern()]
        applier = GreedyRewritePatternApplier(patterns, ctx=ctx, folding_enabled=True)
        PatternRewriteWalker(applier).rewrite_module(module)
