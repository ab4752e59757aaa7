"""Sizes and offsets that are not known, as sums: `n - 2`, where n is some tensor's `?`."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from mesh_dialect.descriptions.base import Number
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Concat, Pad, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS
from mesh_dialect.dialects.properties import constant_number, data_of
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.shard_op import ShardingOp
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.rules.rows import NoChain, Run


class Unknown(NamedTuple):
    """The size of a tensor's dimension, or without a dimension the value of an index."""

    value: SSAValue
    dimension: int | None = None


@dataclass(frozen=True)
class Sum:
    constant: int = 0
    terms: frozenset[tuple[Unknown, int]] = frozenset()
    """Each unknown with its factor."""

    @staticmethod
    def of(unknown: Unknown) -> "Sum":
        return Sum(0, frozenset([(unknown, 1)]))

    def __add__(self, other: "Sum") -> "Sum":
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = frozenset(term for term in factors.items() if term[1])
        return Sum(self.constant + other.constant, terms)

    def __mul__(self, by: int) -> "Sum":
        terms = frozenset((unknown, factor * by) for unknown, factor in self.terms if by)
        return Sum(self.constant * by, terms)

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other * -1

    @property
    def unknowns(self) -> set[Unknown]:
        return {unknown for unknown, _ in self.terms}

    @property
    def is_of_dimensions(self) -> bool:
        return all(unknown.dimension is not None for unknown in self.unknowns)

    @property
    def if_all_are_equal(self) -> tuple[int, int]:
        """The factor of the one unknown that is then left, and the constant."""
        return sum(factor for _, factor in self.terms), self.constant


class Lag(NamedTuple):
    """A run along a `?`: `count` rows from `start` on are copies of those `shift` further on."""

    start: Sum
    count: Sum  # pyright: ignore[reportIncompatibleMethodOverride]
    shift: Sum
    is_whole: bool = False
    """They are all rows of the result and of the source."""

    def through(self, inner: "Run | Lag") -> "Lag":
        """Keeps all rows of `inner`: which of them this lag drops depends on the size."""
        if isinstance(inner, Run):
            if inner.rows.step != 1 or inner.source.step != 1:
                raise NoChain
            shift = inner.source.start - inner.rows.start
            inner = Lag(Sum(inner.rows.start), Sum(len(inner.rows)), Sum(shift))
        return Lag(inner.start - self.shift, inner.count, self.shift + inner.shift)


def may_spread(op: Operation) -> bool:
    """Whether a `?` of an elementwise op's operand may be a 1 that is broadcast."""
    return op.name.startswith(("tosa.", "chlo."))


def _start_if_size_is_kept(loop: Operation, place: int, d: int) -> SSAValue | None:
    carried = loop.regions[0].block.args[1 + place]
    value = terminator_of(loop.regions[0]).operands[place]
    while isinstance(value, OpResult):
        value = sized_like(value, d)
    return loop.operands[3 + place] if value is carried else None


def sized_like(value: SSAValue, d: int) -> SSAValue | None:
    """The value from which `value` has its size along `d`."""
    if isinstance(value, BlockArgument):
        loop = value.block.parent_op()
        is_carried = loop is not None and loop.name == "scf.for"
        return _start_if_size_is_kept(loop, value.index - 1, d) if loop and is_carried else None
    assert isinstance(value, OpResult)
    op = value.op
    if op.name == "scf.for":
        return _start_if_size_is_kept(op, value.index, d)
    if isinstance(op, ShardingOp):
        return op.src
    if op.name in STRUCTURED_OPS:
        return op.operands[value.index - len(op.results)]
    match describe(op):
        case Update(into=into):
            return op.operands[into]
        case Concat(dimension=joined) if joined != d:
            return op.operands[0]
        case Elementwise(arity=arity):
            tensors = [operand for operand in op.operands[:arity] if shape_of(operand)]
            is_plain = len(tensors) == 1 or (tensors and not may_spread(op))
            return tensors[0] if is_plain else None
    return None


class SizeSums:
    """Remembers its answers. Asked in program order, it never recurses deeply."""

    def __init__(self) -> None:
        self._known: dict[Unknown, Sum] = {}

    def dimension(self, value: SSAValue, d: int) -> Sum:
        alike = []
        while Unknown(value, d) not in self._known:
            alike.append(Unknown(value, d))
            source = sized_like(value, d) if shape_of(value)[d] is None else None
            if source is None:
                self._known[alike[-1]] = self._own_size(value, d) or Sum.of(alike[-1])
            else:
                value = source
        size = self._known[Unknown(value, d)]
        self._known.update(dict.fromkeys(alike, size))
        return size

    def _own_size(self, value: SSAValue, d: int) -> Sum | None:
        if (size := shape_of(value)[d]) is not None:
            return Sum(size)
        if not isinstance(op := value.owner, Operation):
            return None
        if op.name in ("tensor.empty", "tensor.splat"):
            size = mixed(shape_of(value), op.operands[op.name == "tensor.splat" :])[d]
            return self.index(size) if isinstance(size, SSAValue) else None
        match describe(op):
            case Slice(ranges=ranges, kept=kept) if ranges[kept[d]].size != -1:
                return self.number(op, ranges[kept[d]].size)
            case Pad(margins=margins) if not margins[d].interior:
                low = self.number(op, margins[d].low)
                high = self.number(op, margins[d].high)
                return low and high and low + self.dimension(op.operands[0], d) + high
            case Concat():
                return sum((self.dimension(piece, d) for piece in op.operands), Sum())
        return None

    def number(self, op: Operation, number: Number) -> Sum | None:
        """None for one that a tensor holds."""
        if isinstance(number, int):
            return Sum(number)
        value = op.operands[number.operand]
        return None if is_tensor(value) else self.index(value)

    def index(self, value: SSAValue) -> Sum:
        unknown = Unknown(value)
        if unknown not in self._known:
            self._known[unknown] = self._computed(value) or Sum.of(unknown)
        return self._known[unknown]

    def _computed(self, value: SSAValue) -> Sum | None:
        if isinstance(known := constant_number(value), int):
            return Sum(known)
        if not isinstance(op := value.owner, Operation):
            return None
        match op.name, *op.operands:
            case "tensor.dim", tensor, d if constant_number(d) in range(len(shape_of(tensor))):
                return self.dimension(tensor, constant_number(d))
            case "arith.addi" | "index.add", a, b:
                return self.index(a) + self.index(b)
            case "arith.subi" | "index.sub", a, b:
                return self.index(a) - self.index(b)
            case "affine.apply", *operands:
                map_ = data_of(op, "map")
                sums = [self.index(operand) for operand in operands]
                return _affine(map_.results[0], sums[: map_.num_dims], sums[map_.num_dims :])
        return None


def _affine(expression: AffineExpr, dimensions: list[Sum], symbols: list[Sum]) -> Sum | None:
    match expression:
        case AffineConstantExpr(value=value):
            return Sum(value)
        case AffineDimExpr(position=position):
            return dimensions[position]
        case AffineSymExpr(position=position):
            return symbols[position]
        case AffineBinaryOpExpr(kind=AffineBinaryOpKind.Add, lhs=lhs, rhs=rhs):
            left, right = (_affine(side, dimensions, symbols) for side in (lhs, rhs))
            return left and right and left + right
        case AffineBinaryOpExpr(kind=AffineBinaryOpKind.Mul, lhs=lhs, rhs=AffineConstantExpr(by)):
            left = _affine(lhs, dimensions, symbols)
            return left and left * by
    return None
