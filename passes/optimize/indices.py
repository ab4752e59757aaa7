"""Evaluating index arithmetic: as a polynomial for any mesh, or as numbers for every device."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import IndexType
from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.collectives import AllReduceOp
from mesh_dialect.ir.queries import AxesQueryOp, MeshShapeOp, ProcessLinearIndexOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.sharding.mesh import Axis, Mesh, positions_in, same_devices

if TYPE_CHECKING:
    from numpy import ndarray

_DEEPEST = 100
_MOST_TERMS = 64
_MOST_DEVICES_TO_LIST = 1 << 20

Polynomial = frozenset[tuple[tuple[int, ...], int]]
"""Terms: the numbers of some unknowns, sorted, and the coefficient of their product."""


def constant(number: int) -> Polynomial:
    return frozenset([((), number)] if number else [])


def add(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    terms = Counter(dict(a))
    terms.update({unknowns: sign * coefficient for unknowns, coefficient in b})
    return frozenset(term for term in terms.items() if term[1])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    terms: Counter[tuple[int, ...]] = Counter()
    for left, x in a:
        terms.update({tuple(sorted(left + right)): x * y for right, y in b})
    return frozenset(term for term in terms.items() if term[1])


def number_of(polynomial: Polynomial) -> int | None:
    terms = dict(polynomial)
    return terms.get((), 0) if terms.keys() <= {()} else None


class Indices:
    """The index values of a program on the mesh `name`."""

    def __init__(self, name: str, mesh: Mesh) -> None:
        self.name = name
        self.mesh = mesh
        self._unknowns: dict[object, int] = {}
        self._polynomials: dict[SSAValue, Polynomial] = {}
        self._numbers: dict[SSAValue, ndarray | None] = {}

    def unknown(self, *key: object) -> Polynomial:
        return frozenset([((self._unknowns.setdefault(key, len(self._unknowns)),), 1)])

    def group_size(self, axes: Iterable[int]) -> Polynomial:
        count = constant(1)
        for axis in axes:
            size = self.mesh.shape[axis]
            count = multiply(count, constant(size) if size else self.unknown("size", axis))
        return count

    def position(self, axes: Iterable[int]) -> Polynomial:
        place = constant(0)
        for axis in axes:
            if self.mesh.shape[axis] != 1:
                place = add(multiply(place, self.group_size([axis])), self.unknown("place", axis))
        return place

    def dimension(self, tensor: SSAValue, d: int) -> Polynomial:
        if (size := shape_of(tensor)[d]) is not None:
            return constant(size)
        if isinstance(tensor.owner, AllReduceOp):
            return self.dimension(tensor.owner.input, d)
        return self.unknown("dimension", tensor, d)

    def divided(self, a: Polynomial, b: Polynomial, remainder: bool = False) -> Polynomial:
        """Of sizes, which are not negative, so that signedness does not matter."""
        x = number_of(a)
        y = number_of(b)
        if x is not None and y is not None and x >= 0 and y > 0:
            return constant(divmod(x, y)[remainder])
        if y == 1:
            return constant(0) if remainder else a
        return self.unknown("divided", a, b, remainder)

    def polynomial(self, value: SSAValue | int, depth: int = _DEEPEST) -> Polynomial:
        if isinstance(value, int):
            return constant(value)
        if value not in self._polynomials:
            found = None
            if depth and isinstance(value, OpResult) and isinstance(value.type, IndexType):
                found = self._expand(value, depth - 1)
            fits = (
                found is not None
                and len(found) <= _MOST_TERMS
                and all(abs(c) < 2**62 and len(u) < 32 for u, c in found)
            )
            self._polynomials[value] = found if found is not None and fits else self.unknown(value)
        return self._polynomials[value]

    def _expand(self, value: OpResult, depth: int) -> Polynomial | None:
        op = value.op
        if (number := constant_number(value)) is not None:
            return constant(number)
        if isinstance(op, AxesQueryOp) and op.mesh_name == self.name:
            axes = [op.asked_axes[value.index]]
            return self.group_size(axes) if isinstance(op, MeshShapeOp) else self.position(axes)
        if isinstance(op, ProcessLinearIndexOp) and op.mesh_name == self.name:
            return self.position(range(self.mesh.rank))
        if op.name == "tensor.dim":
            d = number_of(self.polynomial(op.operands[1], depth))
            in_range = d is not None and 0 <= d < len(shape_of(op.operands[0]))
            return self.dimension(op.operands[0], d or 0) if in_range else None
        if len(op.operands) != 2:
            return None
        a, b = (self.polynomial(operand, depth) for operand in op.operands)
        positive = all(coefficient > 0 for _, coefficient in a | b)
        match op.name.removeprefix("arith."):
            case "addi" | "subi":
                return add(a, b, 1 if op.name == "arith.addi" else -1)
            case "muli":
                return multiply(a, b)
            case "divui" | "divsi" | "floordivsi" | "remui" | "remsi" if positive:
                return self.divided(a, b, "rem" in op.name)
        return None

    def on_every_device(self, value: SSAValue, depth: int = _DEEPEST) -> "ndarray | None":
        """One number for each position of a static mesh, if the position alone decides it."""
        if value not in self._numbers:
            listable = self.mesh.is_static and self.mesh.size <= _MOST_DEVICES_TO_LIST
            self._numbers[value] = None
            if listable and depth and isinstance(value, OpResult):
                self._numbers[value] = self._evaluate(value, depth - 1)
        return self._numbers[value]

    def places(self, axes: Iterable[int], mesh: Mesh | None = None) -> "ndarray":
        import numpy as np

        mesh = mesh or self.mesh
        position_of = positions_in(mesh)
        positions = np.array([position_of[device] for device in self.mesh.devices])
        return np.broadcast_to(mesh.index_along(map(Axis, axes), positions), positions.shape)  # pyright: ignore[reportArgumentType]

    def _evaluate(self, value: OpResult, depth: int) -> "ndarray | None":
        import numpy as np

        from mesh_dialect.runtime.kernels.evaluation import evaluate_op

        op: Operation = value.op
        if (number := number_of(self.polynomial(value))) is not None:
            return np.array(number)
        if isinstance(op, AxesQueryOp | ProcessLinearIndexOp):
            mesh = op.find_mesh()
            if not same_devices(mesh, self.mesh):
                return None
            if isinstance(op, ProcessLinearIndexOp):
                return self.places(range(mesh.rank), mesh)
            axis = op.asked_axes[value.index]
            return (
                np.array(mesh.shape[axis])
                if isinstance(op, MeshShapeOp)
                else self.places([axis], mesh)
            )
        if op.name.partition(".")[0] not in ("arith", "affine") or op.regions or shape_of(value):
            return None
        operands = [self.on_every_device(operand, depth) for operand in op.operands]
        if any(operand is None for operand in operands):
            return None
        try:
            return evaluate_op(op, [array for array in operands if array is not None])[value.index]
        except (MeshError, ValueError):
            return None
