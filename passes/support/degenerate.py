"""Removing pointless work that would communicate: on dimensions of size 0 or 1, or for no user."""

from collections.abc import Collection
from math import prod
from typing import Any

from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import IntegerType
from xdsl.dialects.func import FuncOp
from xdsl.dialects.tensor import EmptyOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.descriptions.arithmetic import Reduce
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Broadcast, Concat, Movement, Pad, Reshape
from mesh_dialect.descriptions.registry import applies, describe, kind_of
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.manual import add_manual_axes, manual_axes
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.reductions import body_kinds


def _starts_from_neutral(op: Operation, reduce: Reduce) -> bool:
    if not isinstance(reduce.combiner, Block):
        return True
    kinds, element = body_kinds(reduce.combiner), element_of(op.results[0])
    return len(kinds) == 1 and constant_number(op.operands[1]) == neutral_element(kinds[0], element)


def _original(value: SSAValue) -> tuple[SSAValue, bool]:
    """The first tensor with the same integers in order, and whether a reduction lies between."""
    is_reduced = False
    while isinstance(value, OpResult) and (op := value.op).operands:
        source = op.operands[0]
        if not is_tensor(source) or is_dynamic([source, value]):
            break
        is_as_large = prod(static_shape(source)) == prod(static_shape(value))
        match describe(op) if is_as_large and element_of(source) == element_of(value) else None:
            case Reshape():
                value = source
            case Broadcast(places=places) if list(places) == sorted(places):
                value = source
            case Reduce() as reduce if _starts_from_neutral(op, reduce):
                value, is_reduced = source, True
            case _:
                break
    return value, is_reduced


def _fold_difference(op: Operation) -> bool:
    """Integers less their sum or maximum along a dimension of size 1 are zeros."""
    type_ = op.results[0].type
    if not isinstance(element_of(type_), IntegerType) or is_dynamic(op.results):
        return False
    if [value.type for value in op.operands] != [type_, type_] or not applies(op, "subtract"):
        return False
    (first, one_reduces), (second, other_reduces) = map(_original, operands := list(op.operands))
    if first is not second or not (one_reduces or other_reduces):
        return False
    zeros = ConstantOp(splat(0, type_))
    zeros.location = op.location
    Rewriter.replace_op(op, zeros)
    erase_behind(operands)
    return True


def _drop_empty_pieces(op: Operation) -> bool:
    """`jnp.pad` writes such concatenations for the dimensions that it leaves alone."""
    empty = [value for value in op.operands if 0 in shape_of(value)]
    if not empty or is_dynamic([*op.operands, *op.results]) or 0 in shape_of(op.results[0]):
        return False
    if not isinstance(describe(op), Concat):
        return False
    op.operands = [value for value in op.operands if value not in empty]
    if len(op.operands) == 1:
        Rewriter.replace_op(op, [], op.operands[:1])
    erase_behind(empty)
    return True


def _drop_unused_movement(op: Operation) -> bool:
    """A gradient leaves unused and empty slices behind, and their price would bend the plan."""
    result, operands = op.results[0], list(op.operands)
    is_empty = 0 in shape_of(result) and not is_dynamic([result, *operands])
    if (result.first_use and not is_empty) or not isinstance(describe(op), Movement):
        return False
    if result.first_use:
        blank = EmptyOp([], result.type)
        blank.location = op.location
        Rewriter.replace_op(op, blank)
    erase_behind([result, *operands])
    return True


def _sum_of_nothing(op: Operation, sums: set[SSAValue]) -> Any:
    """The number that fills the result, if it reduces no rows, or moves one of those `sums`."""
    source = op.operands[0]
    if not (source in sums or 0 in shape_of(source)) or is_dynamic([source, *op.results]):
        return None
    if element_of(source) != element_of(op.results[0]) or 0 in shape_of(op.results[0]):
        return None
    match describe(op):
        case Reduce(combiner=Block()) if 0 in shape_of(source):
            return constant_number(op.operands[1])
        case Broadcast() | Reshape():
            return constant_number(source)
        case Pad(fill=FromOperand(operand=fill)):
            number = constant_number(source)
            return number if repr(number) == repr(constant_number(op.operands[fill])) else None
    return None


def _fold_sum_of_nothing(op: Operation, sums: set[SSAValue]) -> bool:
    """The gradient of `jnp.pad` adds such sums for the dimensions that it leaves alone."""
    if not op.operands or (number := _sum_of_nothing(op, sums)) is None:
        return False
    operands = list(op.operands)
    constant = ConstantOp(splat(number, op.results[0].type))
    constant.location = op.location
    add_manual_axes(constant, manual_axes(op))
    Rewriter.replace_op(op, constant)
    erase_behind(operands)
    sums.add(constant.result)
    return True


def remove_degenerate_work(functions: Collection[FuncOp]) -> bool:
    """Returns whether there was any."""
    changed = False
    sums: set[SSAValue] = set()
    for op in [op for function in functions for op in all_ops(function) if len(op.results) == 1]:
        if not op.parent or not is_tensor(op.results[0]):
            continue
        if kind_of(op) is Elementwise:
            changed |= _fold_difference(op)
        else:
            changed |= (
                _drop_unused_movement(op)
                or _drop_empty_pieces(op)
                or _fold_difference(op)
                or _fold_sum_of_nothing(op, sums)
            )
    return changed
